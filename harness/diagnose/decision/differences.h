// What sets two commands apart, whether or not it changes their step.
#pragma once

#include "harness/capture/step.h"
#include "harness/diagnose/judgement.h"

namespace gradparity::diagnose::decision {

// From the two runs' first steps. After a pass, it also warns of numbers that the two loops log differently.
void add_differences(const capture::Step& reference, const capture::Step& candidate, Judgement& judgement);

}  // namespace gradparity::diagnose::decision
