// Leaves out of a balance the gradients that are not the sum of their contributions on purpose.
#pragma once

#include "harness/diagnose/evidence/evidence.h"

namespace gradparity::diagnose::evidence {

// Without the gradients that the reference changes alike after its backward pass.
Balance balance_beside_reference(const Evidence& so_far);

// Without those whose optimizer sat out the step before, which may be null.
Balance balance_alone(const Step& step, const Step* previous, const Overrides& overrides);

}  // namespace gradparity::diagnose::evidence
