// Measuring the gradients, and finding those whose bounds rest on more than the dtype.
#pragma once

#include "harness/diagnose/evidence/evidence.h"

namespace gradparity::diagnose::evidence {

// The keys of one kind that both runs have, measured but not yet bounded.
Comparisons measure_kind(Kind kind, const Evidence& so_far);

// Whether the two runs share most of their distance from the truth, as when a model rounds an input that it is very
// sensitive to. Such a distance says nothing of how far apart they may be.
bool truth_is_far(const Comparisons& gradients, const noise::Rounding& rounding, Index step);

// A truth, a repeat, drift or large neighbours can widen a bound until a plain fault fits in it. These are the
// gradients that only such a widening lets through, compared with the reference alone. `terms` are the loss's.
Comparisons doubtful_among(const Comparisons& gradients, const NoiseModel& model, std::optional<double> terms);

}  // namespace gradparity::diagnose::evidence
