// The state before a step: it must be the reference's at the start, and later may drift only as the updates did.
#pragma once

#include "harness/diagnose/evidence.h"

namespace gradparity::diagnose {

// Fills in `state` and `drift`.
void compare_state(Evidence& evidence);

}  // namespace gradparity::diagnose
