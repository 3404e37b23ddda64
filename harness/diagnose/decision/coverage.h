// Which of a step's evidence counts, and which stages it leaves unchecked. A stage is checked only if a real fault in
// it would have shown.
#pragma once

#include "harness/diagnose/evidence/evidence.h"

namespace gradparity::diagnose::decision {

using namespace evidence;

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
Coverage coverage_alone(const Evidence& evidence, const std::vector<Finding>& findings);

// What a pass with no reference has ruled out beside its stages, and what the capture gave no means to.
Strings describe_other_checks(const Step& first, bool has_later_steps);

// The candidate's replicas, and the reference's, where the comparisons that count have not seen to them.
std::pair<Replicas, Replicas> check_open_replicas(const Evidence& evidence, const Coverage& coverage);

// What the recorder said of a run, as notes, but for what it has said of the `other` too.
void pass_on_warnings(const Step& step, std::string_view whose, Strings& notes, const Step* other = nullptr);

// What this step leaves to the later ones.
void remember(const Evidence& evidence, const Coverage& coverage, History& history);

}  // namespace gradparity::diagnose::decision
