// Asks the rules in their order.
#pragma once

#include "harness/diagnose/decision/coverage.h"

namespace gradparity::diagnose::decision {

// The findings of the earliest stage that differs, the root cause first; none if the step matches.
std::vector<Finding> find_causes(const Evidence& evidence, const Coverage& coverage);

// Fills in what every finding has: its step and stage, the cause's help, and the collectives behind it.
Finding complete(Finding finding, const Step& step, Stage stage);

}  // namespace gradparity::diagnose::decision
