// From a failing scenario to where it fails, what that needs, and the smallest case with the same cause.
#pragma once

#include "harness/bisect/reruns.h"

namespace gradparity::bisect {

struct Subject {
  Json scenario;  // valid and resolved, with every default of the model filled in
  Runner run;     // gets scenarios with one layout and one precision
  std::function<report::CaseSize(const Json&)> measure;
  // Gets the report so far whenever the best case changes, for a caller that may have to end at once. Optional.
  std::function<void(const report::Report&)> on_best;
};

// Bisects the first of the scenario's runs that fails. The report holds that run and the bisection, whose smallest
// case is the best so far if the search was stopped. If no run fails it holds them all, and no bisection.
report::Report bisect_scenario(const Subject& subject, const Control& control);

}  // namespace gradparity::bisect
