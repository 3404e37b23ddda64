#include "harness/diagnose/evidence/clipping.h"

#include <algorithm>

#include "harness/diagnose/evidence/gradients.h"

namespace gradparity::diagnose::evidence {
namespace {

bool declares_clips(const Step& step) { return !step.first().clips.empty(); }

// Holds a logged norm to the reference's. It then has the gradients' own noise, and both runs' errors of summing.
NormAudit against_reference(NormAudit norm, const NormAudit& theirs, const Evidence& evidence) {
  const double bound =
      evidence.overrides.bound(norm.clip.norm_key)
          .value_or(std::max(norm.limits.below + theirs.limits.above, norm.limits.above + theirs.limits.below) +
                    evidence.noise.assumed().limit + evidence.noise.drift());
  norm.own = *std::ranges::find_if(theirs.logged, [](double value) { return !std::isnan(value); });
  norm.limits = {bound, bound};
  norm.judge_logged();
  return norm;
}

bool has_finite(const std::vector<double>& logged) {
  return std::ranges::any_of(logged, [](double value) { return std::isfinite(value); });
}

// A clip leaves its threshold times the exact norm over the computed one, less what the epsilon takes.
bool sits_at(const NormAudit& norm, double threshold) {
  const double least = threshold * (1 - norm.limits.above) - kClipEpsilon;
  return norm.own >= least && norm.own <= threshold * (1 + norm.limits.below);
}

std::vector<double> thresholds_for(const NormAudit& norm) {
  std::vector<double> thresholds;
  const bool sharp = norm.limits.below + norm.limits.above <= margin::kSharpNorm;
  // A logged norm that is the gradients' own outweighs a coincidence that is merely unlikely.
  if (!sharp && !norm.logged.empty() && norm.ok()) return thresholds;
  thresholds.push_back(1);
  if (std::isfinite(norm.clip.max_norm) && sharp) thresholds.push_back(norm.clip.max_norm);
  for (int exponent = margin::kLeastThresholdExponent; sharp && exponent <= margin::kMostThresholdExponent;
       ++exponent) {
    for (double digits : margin::kRoundThresholds) thresholds.push_back(digits * std::pow(10, exponent));
  }
  return thresholds;
}

// A clip's coefficient leaves every bit of the values in use. Values that were typed in have round norms by design.
bool look_computed(const Evidence& evidence) {
  std::set<double> magnitudes;
  for (const Comparison& tensor : evidence.gradients) {
    for (double value : compare::sample(tensor.candidate(), true).values) magnitudes.insert(std::abs(value));
    if (std::ssize(magnitudes) >= margin::kLeastComputed) return true;
  }
  return false;
}

std::optional<double> threshold_met(const ClipAudit& own, const ClipAudit& theirs, const Evidence& evidence) {
  for (std::size_t i = 0; i < own.norms.size(); ++i) {
    for (double threshold : thresholds_for(own.norms[i])) {
      if (threshold > 0 && sits_at(own.norms[i], threshold) && sits_at(theirs.norms[i], threshold))
        return look_computed(evidence) ? std::optional(threshold) : std::nullopt;
    }
  }
  return std::nullopt;
}

}  // namespace

ClipEvidence compare_clipping(const Evidence& so_far) {
  const Step &reference = so_far.reference(), &candidate = so_far.candidate();
  const auto clips = clips_or_none(declares_clips(reference) ? reference : candidate);
  KnownGradients known, expected;
  for (const Comparison& tensor : so_far.gradients) {
    known[tensor.key] = {tensor.tensor, tensor.direct.norm()};
    expected[tensor.key] = {tensor.reference.terms[0].tensor, tensor.direct.baseline()};
  }
  const ClipAudit theirs = audit_clipping(reference, clips, expected, so_far.overrides);
  ClipEvidence found{audit_clipping(candidate, clips, known, so_far.overrides)};
  ClipAudit& audit = found.audit;
  found.norm = audit.norms[0].own;
  found.threshold_met = threshold_met(audit, theirs, so_far);
  // If the candidate keeps to clips that the reference declares and breaks, a difference is not the candidate's fault.
  const bool blameless = audit.ok() && declares_clips(reference);

  double slack = 0;
  for (std::size_t i = 0; i < audit.norms.size(); ++i) {
    NormAudit& norm = audit.norms[i];
    const NormAudit& other = theirs.norms[i];
    slack += std::max(norm.limits.below + other.limits.above, norm.limits.above + other.limits.below);
    if (other.ok() || !has_finite(other.logged) || norm.logged.empty()) continue;
    NormAudit compared = against_reference(norm, other, so_far);
    if (norm.ok() && !compared.ok()) {
      found.reference_at_odds = found.reference_at_odds || norm.bites() || other.bites();
    } else {
      found.norms_compared.push_back(norm.clip.norm_key);
      norm = std::move(compared);
    }
  }

  if (!failing(theirs.clipped).empty()) {
    Comparisons direct = measure_kind(Kind::clipped, so_far);
    const NoiseModel model = so_far.noise.with(typical_of(direct));
    bound_by_noise(direct, model, so_far.overrides);
    const Scale scale = fit_scales(direct, model, so_far.loss.expected_tokens, slack).common;
    if (blameless && (!failing(direct).empty() || !scale.ok)) {
      found.reference_at_odds = true;
    } else {
      std::tie(audit.clipped, found.scale, found.basis) =
          std::tuple(std::move(direct), scale, ClipEvidence::Basis::reference);
    }
  } else if (!declares_clips(reference) && !declares_clips(candidate) && theirs.clipped.empty()) {
    found.basis = ClipEvidence::Basis::none;
  }
  return found;
}

}  // namespace gradparity::diagnose::evidence
