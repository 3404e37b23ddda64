// Whether one run's logged norm, and the coefficient that it applied, follow from its own gradients.
#pragma once

#include <map>

#include "harness/diagnose/evidence/comparison.h"

namespace gradparity::diagnose::evidence {

struct NormAudit {
  capture::Clip clip;
  Strings keys;  // the gradients that it covers
  std::vector<TensorPtr> gradients;
  double own = 0;              // their norm, counting each element once
  noise::NormLimits limits;    // of a norm that the run computes, about `own`
  TensorPtr tensor;            // of the logged norm, if there is one
  std::vector<double> logged;  // by rank; NaN where a rank logged none, and empty if none did
  double error = 0;            // of the worst rank's, relative to `own`
  double bound = 0;            // the limit on that side
  bool ranks_agree = true;
  double coefficient = 1;  // from the logged norm, or from `own` where there is none

  // With no logged norm nothing can be wrong, even where a gradient's NaN leaves no bound.
  bool ok() const { return logged.empty() || (error <= bound && ranks_agree); }
  bool admits(double norm) const { return norm >= own * (1 - limits.below) && norm <= own * (1 + limits.above); }
  bool takes_effect() const { return coefficient < 1; }

  // Whether the gradients have the norm that a clip at this threshold would have left them.
  bool sits_at(double threshold) const;

  // Sets `error` and `bound` from the logged norms.
  void judge_logged();
};

struct ClipAudit {
  std::vector<NormAudit> norms;
  Comparisons clipped;  // each clipped gradient against the coefficient times the run's own gradient

  bool norms_ok() const;
  bool ok() const { return norms_ok() && failing(clipped).empty(); }
};

// What is known of gradients already, by key, which saves a pass over each.
struct KnownGradient {
  TensorPtr tensor;
  double l2_norm = 0;
};
using KnownGradients = std::map<std::string, KnownGradient>;

// `clips` may have an infinite threshold, to check a logged norm alone.
ClipAudit audit_clipping(const Step& step, const std::vector<capture::Clip>& clips, const KnownGradients& known,
                         const Overrides& overrides);

// PyTorch adds this to the norm that it divides by.
constexpr double kClipEpsilon = 1e-6;
double clip_coefficient(double max_norm, double norm);

// The clips that a step declares, or one that never takes effect.
std::vector<capture::Clip> clips_or_none(const Step& step);

}  // namespace gradparity::diagnose::evidence
