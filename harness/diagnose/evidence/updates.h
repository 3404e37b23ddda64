// Comparing what the optimizer did to the weights, whatever optimizer it is.
#pragma once

#include "harness/diagnose/evidence/evidence.h"

namespace gradparity::diagnose::evidence {

// Each result compares the moves, `updated - param`, but keeps the tensors of the updated weights.
// `direct` holds the candidate's move against the baseline's, except that its `dd` is between the updated weights,
// and its `peak_b` is the largest move of any element, judged or not.
Comparisons compare_updates(const Evidence& so_far, const Sides& next);

}  // namespace gradparity::diagnose::evidence
