// From a failing scenario to where it fails, what that needs, and the smallest case with the same cause.
#pragma once

#include "harness/bisect/reruns.h"

namespace gradparity::bisect {

struct Subject {
  Json scenario;  // resolved, with every default of the model filled in
  Runner run;     // gets scenarios with one layout and one precision
  std::function<report::CaseSize(const Json&)> measure;
};

// Bisects the first of the scenario's runs that fails. The report holds that run and the bisection, whose smallest
// case is the best so far if the search was stopped. If no run fails it holds them all, and no bisection.
report::Report bisect_scenario(const Subject& subject, const Control& control);

}  // namespace gradparity::bisect
