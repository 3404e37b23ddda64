// The order in which the rules are asked.
#pragma once

#include "harness/diagnose/evidence.h"
#include "harness/diagnose/judgement.h"

namespace gradparity::diagnose {

// The findings of the earliest stage that differs, the root cause first; none if the step matches.
std::vector<Finding> find_causes(const Evidence& evidence);

// Fills in what every finding has: its step and stage, the cause's help, and the collectives behind it.
Finding complete(Finding finding, const Step& step, const std::string& stage);

}  // namespace gradparity::diagnose
