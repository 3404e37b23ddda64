#include "harness/diagnose/evidence/clipping.h"

#include <algorithm>

#include "harness/diagnose/evidence/parts.h"

namespace gradparity::diagnose::evidence {
namespace {

bool declares_clips(const Step& step) { return !step.first().clips.empty(); }

// How far apart two runs' norms of the same gradients may be, relatively.
double summing_errors(const NormAudit& a, const NormAudit& b) {
  return std::max(a.limits.below + b.limits.above, a.limits.above + b.limits.below);
}

// Holds a logged norm to the reference's. It then has the gradients' own noise, and both runs' errors of summing.
NormAudit against_reference(NormAudit norm, const NormAudit& theirs, const Evidence& evidence) {
  const double bound =
      evidence.overrides.bound(norm.clip.norm_key)
          .value_or(summing_errors(norm, theirs) + evidence.noise.assumed().limit + evidence.noise.drift());
  norm.own = *std::ranges::find_if(theirs.logged, [](double value) { return !std::isnan(value); });
  norm.limits = {bound, bound};
  norm.judge_logged();
  return norm;
}

bool has_finite(const std::vector<double>& logged) {
  return std::ranges::any_of(logged, [](double value) { return std::isfinite(value); });
}

struct Threshold {
  double value;
  double density;  // of numbers that are as likely a choice, in a unit of their logarithm
};

// The thresholds that a clip before this norm may have had: the declared one, or else the nearest round numbers.
std::vector<Threshold> thresholds_for(const NormAudit& norm) {
  if (!(norm.own > 0) || !std::isfinite(norm.own)) return {};
  if (std::isfinite(norm.clip.max_norm)) return {{norm.clip.max_norm, 1}};
  std::vector<Threshold> thresholds{{1, 0}};  // nearly every job's
  const double unit = std::pow(10, std::floor(std::log10(norm.own)));
  for (double step : {unit, unit / 10}) thresholds.push_back({std::round(norm.own / step) * step, norm.own / step});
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

void look_for_threshold(const ClipAudit& theirs, const Evidence& evidence, ClipEvidence& found) {
  for (std::size_t i = 0; i < theirs.norms.size(); ++i) {
    const NormAudit& own = found.audit.norms[i];
    for (const auto& [threshold, density] : thresholds_for(own)) {
      if (!(threshold > 0) || !own.sits_at(threshold) || !theirs.norms[i].sits_at(threshold)) continue;
      const double width = own.limits.below + own.limits.above + kClipEpsilon / threshold, chance = density * width;
      // A logged norm that is the gradients' own outweighs all but a sharp coincidence.
      const bool vouched = !own.logged.empty() && own.ok();
      if (vouched ? std::max(chance, width) > margin::kShowsClipDespiteLog : chance > margin::kSuggestsClip) continue;
      if (!look_computed(evidence)) return;
      found.threshold_met = threshold;
      found.clip_shown = chance <= margin::kShowsClip;
      return;
    }
  }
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
  found.reference_norms_ok = theirs.norms_ok();
  look_for_threshold(theirs, so_far, found);
  // If the candidate keeps to clips that the reference declares and breaks, a difference is not the candidate's fault.
  const bool blameless = audit.ok() && declares_clips(reference);

  double slack = 0;
  for (std::size_t i = 0; i < audit.norms.size(); ++i) {
    NormAudit& norm = audit.norms[i];
    const NormAudit& other = theirs.norms[i];
    slack += summing_errors(norm, other);
    if (other.ok() || !has_finite(other.logged) || norm.logged.empty()) continue;
    NormAudit compared = against_reference(norm, other, so_far);
    if (norm.ok() && !compared.ok()) {
      found.reference_at_odds = found.reference_at_odds || norm.takes_effect() || other.takes_effect();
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
