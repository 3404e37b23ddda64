// The candidate's clipping, held to the formula where the reference follows it, and else to the reference itself.
#pragma once

#include "harness/diagnose/evidence/clip_audit.h"
#include "harness/diagnose/evidence/comparison.h"

namespace gradparity::diagnose::evidence {

struct Evidence;

struct ClipEvidence {
  enum class Basis : std::uint8_t {
    formula,
    reference,  // its capture lacks some gradients, or it clips in a way that it does not declare
    none,       // no threshold is declared, and the reference has no clipped gradients
  };

  ClipAudit audit;
  Basis basis = Basis::formula;  // of `audit.clipped`
  Scale scale;                   // of the clipped gradients, where the reference is their basis
  Strings norms_compared;        // keys of norms that were held to the reference's, as it breaks the formula

  bool reference_norms_ok = true;
  // The candidate follows the clips that the reference declares, the reference does not, and the two differ.
  bool reference_at_odds = false;

  // A round number that both runs' gradients have for their norm, as they would after a clip that nobody saw.
  std::optional<double> threshold_met;
  bool clip_shown = false;  // that can hardly be chance
  double norm = 0;          // of the first clip's gradients, in the candidate

  // Norms that both runs logged before such a clip show a common factor after all.
  bool hides_scale() const { return threshold_met && norms_compared.empty(); }
};

ClipEvidence compare_clipping(const Evidence& so_far);

}  // namespace gradparity::diagnose::evidence
