// Factors fitted over many tensors. Rounding errors point every way and cancel in a fit, so a factor shows far below
// each tensor's bound.
#pragma once

#include "harness/diagnose/evidence/comparison.h"

namespace gradparity::diagnose::evidence {

struct Scale {
  double factor = 1, bound = 0;  // no bound where nothing was fitted
  bool ok = true;
  bool in_doubt = false;  // past the bound, but the tensors are noisier than expected, and enough so to explain it
};

struct Scales {
  Scale common;
  std::map<int, Scale> by_rank;  // of all that the rank holds
};

// `terms` is the number of terms in the loss, and `slack` a factor's error that has another source.
Scales fit_scales(const Comparisons& stage, const NoiseModel& model, std::optional<double> terms, double slack = 0);

}  // namespace gradparity::diagnose::evidence
