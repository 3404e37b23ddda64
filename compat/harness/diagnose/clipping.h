// Whether a run's logged norm, and the coefficient that it applied, follow from its own gradients.
#pragma once

#include <map>

#include "harness/diagnose/comparison.h"

namespace gradparity::diagnose {

struct NormAudit {
  capture::Clip clip;
  Strings keys;                // the gradients that it covers
  double own = 0;              // their norm, counting each element once
  std::vector<double> logged;  // by rank; NaN where a rank logged none, and empty if none did
  double error = 0;            // of the worst rank's, relative to `own`
  double bound = 0;
  bool ranks_agree = true;
  double coefficient = 1;  // from the logged norm, or from `own` where there is none

  bool ok() const { return error <= bound && ranks_agree; }
};

struct ClipAudit {
  std::vector<NormAudit> norms;
  Comparisons clipped;  // each clipped gradient against the coefficient times the run's own gradient

  bool norms_ok() const;
};

// `clips` may have an infinite threshold, to check a logged norm alone. `l2_norms` saves a pass for the keys in it.
ClipAudit audit_clipping(const Step& step, const std::vector<capture::Clip>& clips,
                         const std::map<std::string, double>& l2_norms, const Overrides& overrides);

double clip_coefficient(double max_norm, double norm);

// The clips that a step declares, or one that never bites.
std::vector<capture::Clip> clips_or_none(const Step& step);

}  // namespace gradparity::diagnose
