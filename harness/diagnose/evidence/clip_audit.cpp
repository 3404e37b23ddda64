#include "harness/diagnose/evidence/clip_audit.h"

#include <algorithm>

#include "harness/compare/viewed_tensor.h"
#include "harness/core/text.h"
#include "harness/diagnose/evidence/loss.h"

namespace gradparity::diagnose::evidence {
namespace {

using compare::larger;

// Below this many elements, the margin for adding up norms covers what a serial sum can lose.
constexpr Index kLeastSimulated = 1024;

// What the clips so far have done to one gradient.
struct Gradient {
  std::string key;
  TensorPtr tensor;
  std::optional<double> l2_norm;
  double spread = 0;
  double coefficient = 1;      // by the formula
  double least = 1, most = 1;  // that the run may have applied
};

std::vector<Gradient> gradients_of(const Step& step, const KnownGradients& known) {
  std::vector<Gradient> all;
  for (const std::string& key : step.keys(Kind::grad)) all.push_back({key});
  parallel_for(all.size(), [&](std::size_t i) {
    Gradient& gradient = all[i];
    const auto found = known.find(gradient.key);
    gradient.tensor = found != known.end() ? found->second.tensor : compare::tensor_of(step, gradient.key);
    if (found != known.end() && !gradient.tensor->sketched()) gradient.l2_norm = found->second.l2_norm;
    gradient.spread = compare::spread(*gradient.tensor);
  });
  std::erase_if(all, [](const Gradient& gradient) { return !gradient.tensor->layout().complete; });
  return all;
}

// The relative amount by which PyTorch's fp32 norm of these gradients falls short on a CPU. It depends on their values,
// so the sum is simulated. Where ranks join flat shards of several tensors, each sum goes on from the earlier ones.
double shortfall_of(const Step& step, const std::vector<Gradient*>& gradients, const std::vector<double>& lengths) {
  std::vector<double> starts(gradients.size()), lost(gradients.size());
  double squares = 0, joined = 0;
  for (std::size_t i = 0; i < gradients.size(); ++i) {
    const double own = std::pow(lengths[i] / gradients[i]->coefficient, 2);
    const bool flat = step.pieces(gradients[i]->key).front().entry->flat.has_value();
    starts[i] = flat ? joined : 0;
    joined += flat ? own * static_cast<double>(gradients[i]->tensor->layout().copies) / step.ranks() : 0;
    squares += own;
  }
  parallel_for(gradients.size(), [&](std::size_t i) {
    if (gradients[i]->tensor->size() >= kLeastSimulated) lost[i] = gradients[i]->tensor->lost_squares(starts[i]);
  });
  double share = 0;
  for (double own : lost) share += own / squares;
  return std::isfinite(share) ? std::min(1 - std::sqrt(std::max(0.0, 1 - share)), margin::kMostShortfall) : 0;
}

// The simulation costs a pass, so it is made only where a norm has something to answer for: one was logged or applied,
// or it lies just above 1, where an unseen clip by a norm that fell short would leave it.
bool needs_shortfall(const Step& step, const NormAudit& audit, DType type) {
  const bool on_cpu = step.first().device.empty() || step.first().device == "cpu";
  const bool used = step.has(audit.clip.norm_key) || !step.keys(Kind::clipped).empty() ||
                    (audit.own > 1 && audit.own < 1 + margin::kMostShortfall);
  return on_cpu && used && audit.clip.norm_type == 2 && type != DType::fp64;
}

// How far off the norm may be for what sketches only estimate: a sum that is pending, or a norm with no statistic.
double guessed_share(const NormAudit& audit, const std::vector<double>& lengths) {
  const double p = audit.clip.norm_type;
  double share = 0;
  for (std::size_t i = 0; i < lengths.size(); ++i) {
    if (audit.gradients[i]->knows_norm(p)) continue;
    if (p != 2) return HUGE_VAL;
    share += lengths[i] > 0 ? std::pow(lengths[i] / audit.own, 2) : 0;
  }
  return share * (NoiseModel::sketch_blur() - 1);
}

NormAudit audit_norm(const Step& step, const capture::Clip& clip, const std::vector<Gradient*>& gradients,
                     const Overrides& overrides) {
  NormAudit audit{.clip = clip};
  const double p = clip.norm_type;
  std::vector<double> lengths(gradients.size());
  parallel_for(gradients.size(), [&](std::size_t i) {
    const Gradient& gradient = *gradients[i];
    lengths[i] = gradient.coefficient * (p == 2 && gradient.l2_norm ? *gradient.l2_norm : gradient.tensor->norm(0, p));
  });
  DType type = DType::fp64;
  double spread = 0, elements = 0;
  for (std::size_t i = 0; i < gradients.size(); ++i) {
    const double power = std::isinf(p) ? 0 : std::pow(lengths[i], p);
    audit.own = std::isinf(p) ? larger(audit.own, lengths[i]) : audit.own + power;
    elements += power * static_cast<double>(gradients[i]->tensor->size());
    spread = std::hypot(spread, gradients[i]->spread);
    audit.keys.push_back(gradients[i]->key);
    audit.gradients.push_back(gradients[i]->tensor);
    if (narrower(step.dtype(gradients[i]->key), type)) type = step.dtype(gradients[i]->key);
  }
  elements = std::isfinite(elements / audit.own) ? elements / audit.own : 0;
  if (!std::isinf(p)) audit.own = std::pow(audit.own, 1 / p);
  if (!overrides.ignores(clip.norm_key)) audit.logged = by_rank(step, clip.norm_key);
  if (!audit.logged.empty()) audit.tensor = compare::tensor_of(step, clip.norm_key);
  if (!audit.logged.empty() && narrower(step.dtype(clip.norm_key), type)) type = step.dtype(clip.norm_key);

  // Replicas that round independently have norms of their own.
  const double replicas = spread > 0 ? spread / audit.own : 0;
  const double shortfall = needs_shortfall(step, audit, type) ? shortfall_of(step, gradients, lengths) : 0;
  const noise::NormLimits limits = NoiseModel::norm(type, elements, shortfall);
  const auto chosen = overrides.bound(clip.norm_key);
  const double guessed = guessed_share(audit, lengths);
  audit.limits = {chosen.value_or(limits.below + replicas + guessed),
                  chosen.value_or(limits.above + replicas + guessed)};
  audit.judge_logged();

  // Ranks may add the same terms in different orders, but all must clip alike.
  const double alike = NoiseModel::norm(type).above;
  double least = HUGE_VAL, most = -HUGE_VAL;
  for (double value : audit.logged) std::tie(least, most) = std::pair(std::fmin(least, value), std::fmax(most, value));
  const bool logged = least <= most;
  audit.ranks_agree = !logged || most - least <= alike * most || (replicas > 0 && audit.error <= replicas + alike);

  const auto first = std::ranges::find_if(audit.logged, [](double value) { return !std::isnan(value); });
  const double norm = logged ? *first : audit.own;
  const noise::NormLimits doubt = logged ? noise::NormLimits{alike + replicas, alike + replicas} : audit.limits;
  audit.coefficient = clip_coefficient(clip.max_norm, norm);
  for (Gradient* gradient : gradients) {
    gradient->coefficient *= audit.coefficient;
    gradient->least *= clip_coefficient(clip.max_norm, std::isinf(doubt.above) ? HUGE_VAL : norm * (1 + doubt.above));
    // A hand-written clip may leave out PyTorch's epsilon, and that should not put it at the very limit.
    gradient->most *= clip_coefficient(clip.max_norm, std::max(0.0, norm * (1 - doubt.below) - 2 * kClipEpsilon));
  }
  return audit;
}

std::optional<Comparison> compare_clipped(const Step& step, const Gradient& gradient, const Overrides& overrides) {
  const std::string key = sibling(Kind::clipped, gradient.key);
  if (!step.has(key) || step.shape(key) != gradient.tensor->shape() || overrides.ignores(key)) return std::nullopt;
  const double coefficient = gradient.coefficient;
  Comparison tensor{
      .key = key, .tensor = compare::tensor_of(step, key), .reference = gradient.tensor->copy() * coefficient};
  measure(tensor);
  const double stored = std::max(unit_roundoff(step.dtype(key)), unit_roundoff(step.dtype(gradient.key)));
  const double furthest = tensor.direct.fit() > 1 ? gradient.most : gradient.least;
  const double doubt = coefficient > 0 ? std::abs(furthest / coefficient - 1) : 0;
  const double replicas = tensor.spread > 0 ? gradient.spread * coefficient : 0;
  // fp16 loses small values altogether.
  const double underflow = step.dtype(key) == DType::fp16 ? 0x1p-24 * std::sqrt(tensor.tensor->size()) : 0;
  const double length = (margin::kOneOperation * stored + doubt) * tensor.observed.size + 2 * replicas + underflow;
  allow(tensor, length, length, overrides);
  return tensor;
}

}  // namespace

// A clip leaves its threshold times the exact norm over the computed one, less what the epsilon takes.
bool NormAudit::sits_at(double threshold) const {
  const double least = threshold * (1 - limits.above) - kClipEpsilon;
  return std::isfinite(threshold + limits.above) && own >= least && own <= threshold * (1 + limits.below);
}

void NormAudit::judge_logged() {
  error = 0;
  bound = limits.above;
  // A NaN stands for a rank that logged nothing, unless the rank logged just that.
  const auto finite = [&](std::size_t k) { return !tensor->first_non_finite(k, nullptr); };
  if (tensor && !std::ranges::all_of(tensor->layout().distinct, finite)) error = std::nan("");
  for (std::size_t rank = 0; rank < logged.size() && !std::isnan(error); ++rank) {
    const double off = logged[rank] == own ? 0 : std::abs(logged[rank] - own) / own;
    const double limit = logged[rank] < own ? limits.below : limits.above;
    if (!std::isnan(logged[rank]) && !std::isinf(limit) && !(off * bound <= error * limit))
      std::tie(error, bound) = std::pair(off, limit);
  }
}

double clip_coefficient(double max_norm, double norm) { return std::min(1.0, max_norm / (norm + kClipEpsilon)); }

std::vector<capture::Clip> clips_or_none(const Step& step) {
  return step.first().clips.empty() ? std::vector<capture::Clip>{{.max_norm = HUGE_VAL}} : step.first().clips;
}

bool ClipAudit::norms_ok() const { return std::ranges::all_of(norms, &NormAudit::ok); }

ClipAudit audit_clipping(const Step& step, const std::vector<capture::Clip>& clips, const KnownGradients& known,
                         const Overrides& overrides) {
  std::vector<Gradient> gradients = gradients_of(step, known);
  ClipAudit result;
  for (const capture::Clip& clip : clips) {
    const PatternIndex keys(clip.keys);
    std::vector<Gradient*> its;
    for (Gradient& gradient : gradients) {
      if (keys.empty() || keys.matches(gradient.key) || keys.matches(capture::name_in(gradient.key)))
        its.push_back(&gradient);
    }
    result.norms.push_back(audit_norm(step, clip, its, overrides));
  }
  std::vector<std::optional<Comparison>> clipped(gradients.size());
  parallel_for(gradients.size(), [&](std::size_t i) { clipped[i] = compare_clipped(step, gradients[i], overrides); });
  for (auto& tensor : clipped) {
    if (tensor) result.clipped.push_back(std::move(*tensor));
  }
  return result;
}

}  // namespace gradparity::diagnose::evidence
