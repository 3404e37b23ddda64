// The state before a step: it must be the reference's at the start, and later may drift only as the updates did.
#pragma once

#include "harness/diagnose/evidence/evidence.h"

namespace gradparity::diagnose::evidence {

// Bounds all of it in step 0, and the weights alone after that.
Comparisons compare_state(const Evidence& so_far);

// Puts the ranks' sum in the place of each buffer that counts a rank's own tokens. Returns their keys.
Strings sum_counters(Comparisons& state, const Evidence& so_far);

// The relative error of this step's gradients that the weights' distance from the reference's explains.
double drift_of(const Evidence& so_far);

// Bounds the buffers and the optimizer's state of a later step. They are computed as gradients are, so need the drift.
void bound_statistics(Comparisons& state, const Evidence& so_far, const NoiseModel& drifted);

}  // namespace gradparity::diagnose::evidence
