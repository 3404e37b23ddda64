// Which of a step's evidence counts, and which stages it leaves unchecked. A stage is checked only if a real fault in
// it would have shown.
#pragma once

#include "harness/diagnose/evidence/evidence.h"

namespace gradparity::diagnose::decision {

using namespace evidence;
// The released headers have types of these names too.
using evidence::Evidence;
using evidence::History;

struct Coverage {
  std::map<Stage, std::string> unchecked;  // why
  std::set<Stage> set_aside;               // their comparisons say nothing, not even where they fail
  std::string scale_unchecked;             // why a factor common to the loss and all gradients would not have shown
  Strings notes;

  Selection admitted(const Evidence& evidence, Stage stage) const;
  Selection admitted(const Evidence& evidence) const;  // in the order of the stages

  // Those that differ. A loss that differs only in how it was logged is not among them.
  Selection suspects(const Evidence& evidence, Stage stage) const;
};

Coverage coverage_of(const Evidence& evidence);

// What the recorder said of a run, as notes.
void pass_on_warnings(const Step& step, std::string_view whose, Strings& notes);

// What this step leaves to the later ones.
void remember(const Evidence& evidence, const Coverage& coverage, History& history);

}  // namespace gradparity::diagnose::decision
