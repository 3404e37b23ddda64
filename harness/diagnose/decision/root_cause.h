// Asks the rules as the table in order.cpp says.
#pragma once

#include "harness/diagnose/decision/coverage.h"

namespace gradparity::diagnose::decision {

// The root cause first; none if nothing is wrong in the step.
std::vector<Finding> find_causes(const Evidence& evidence, const Coverage& coverage, Pairing pairing,
                                 const Replicas& replicas);

// Fills in what every finding has: its step and stage, the cause's help, and the collectives behind it.
Finding complete(Finding finding, const Step& step, Stage stage);

}  // namespace gradparity::diagnose::decision
