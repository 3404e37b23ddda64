#include "harness/diagnose/clipping.h"

#include <algorithm>
#include <limits>

namespace gradparity::diagnose {
namespace {

bool covered(const capture::Clip& clip, const std::string& key) {
  return clip.keys.empty() || matches_any(clip.keys, key) || matches_any(clip.keys, capture::name_in(key));
}

void read_logged(const Step& step, NormAudit& audit, DType& type) {
  const std::string& key = audit.clip.norm_key;
  if (!step.has(key)) return;
  if (narrower(step.dtype(key), type)) type = step.dtype(key);
  audit.logged.assign(step.ranks(), std::numeric_limits<double>::quiet_NaN());
  double least = HUGE_VAL, most = 0;
  for (const auto& [rank, entry] : step.pieces(key)) {
    if (entry->empty()) continue;
    const double value = audit.logged[rank] = entry->stored[0] * entry->scale;
    audit.error = worse(audit.error, value == audit.own ? 0 : std::abs(value - audit.own) / audit.own);
    least = std::min(least, value);
    most = std::max(most, value);
  }
  // Ranks may add the same terms in different orders, but all must clip alike.
  audit.ranks_agree = most - least <= compare::norm_bound(type, 0) * most;
}

}  // namespace

double clip_coefficient(double max_norm, double norm) { return std::min(1.0, max_norm / (norm + 1e-6)); }

std::vector<capture::Clip> clips_or_none(const Step& step) {
  return step.first().clips.empty() ? std::vector<capture::Clip>{{.max_norm = HUGE_VAL}} : step.first().clips;
}

bool ClipAudit::norms_ok() const { return std::ranges::all_of(norms, &NormAudit::ok); }

ClipAudit audit_clipping(const Step& step, const std::vector<capture::Clip>& clips,
                         const std::map<std::string, double>& l2_norms, const Overrides& overrides) {
  struct Applied {
    double coefficient = 1, doubt = 0;
  };
  std::map<std::string, Applied> applied;  // clips act one after another
  ClipAudit result;
  for (const capture::Clip& clip : clips) {
    NormAudit audit{.clip = clip};
    DType type = DType::fp64;
    Index largest = 0;
    double spread = 0;
    for (const std::string& key : step.keys("grad")) {
      if (!covered(clip, key)) continue;
      const TensorView view(step, key);
      if (!view.complete()) continue;
      const auto known = l2_norms.find(key);
      const double length = applied[key].coefficient * (clip.norm_type == 2 && known != l2_norms.end()
                                                            ? known->second
                                                            : compare::norm(view.copy(0), clip.norm_type));
      audit.own = std::isinf(clip.norm_type) ? worse(audit.own, length) : audit.own + std::pow(length, clip.norm_type);
      audit.keys.push_back(key);
      largest = std::max(largest, view.size());
      spread = std::hypot(spread, spread_of(view));
      if (narrower(step.dtype(key), type)) type = step.dtype(key);
    }
    if (!std::isinf(clip.norm_type)) audit.own = std::pow(audit.own, 1 / clip.norm_type);
    if (!overrides.ignores(clip.norm_key)) read_logged(step, audit, type);
    // Replicas that round independently have norms of their own.
    const double replicas = spread > 0 ? spread / audit.own : 0;
    audit.ranks_agree = audit.ranks_agree || (replicas > 0 && audit.error <= replicas + compare::norm_bound(type, 0));
    audit.bound = overrides.bound(clip.norm_key).value_or(compare::norm_bound(type, largest) + replicas);

    const auto logged = std::ranges::find_if(audit.logged, [](double value) { return !std::isnan(value); });
    const double norm = logged != audit.logged.end() ? *logged : audit.own;
    audit.coefficient = clip_coefficient(clip.max_norm, norm);
    const double doubt = logged != audit.logged.end() ? compare::norm_bound(type, 0) + replicas : audit.bound;
    for (const std::string& key : audit.keys) {
      applied[key].coefficient *= audit.coefficient;
      applied[key].doubt += norm * (1 + doubt) + 1e-6 > clip.max_norm ? doubt : 0;
    }
    result.norms.push_back(std::move(audit));
  }

  for (const std::string& key : step.keys("clipped")) {
    const std::string gradient = "grad/" + capture::name_in(key);
    const auto own = whole_field(&step, gradient, step.shape(key));
    if (!own || overrides.ignores(key)) continue;
    result.clipped.push_back(
        {.key = key, .view = TensorView(step, key), .reference = *own * applied[gradient].coefficient});
  }
  measure_all(result.clipped);
  for (Comparison& tensor : result.clipped) {
    const std::string gradient = "grad/" + capture::name_in(tensor.key);
    const double stored = std::max(unit_roundoff(step.dtype(tensor.key)), unit_roundoff(step.dtype(gradient)));
    const double replicas =
        tensor.spread > 0 ? spread_of(TensorView(step, gradient)) * applied[gradient].coefficient : 0;
    // fp16 loses small values altogether.
    const double underflow = step.dtype(tensor.key) == DType::fp16 ? 0x1p-24 * std::sqrt(tensor.view.size()) : 0;
    const double length = (4 * stored + applied[gradient].doubt) * tensor.observed.size + 2 * replicas + underflow;
    tensor.allow(length, length, overrides);
  }
  return result;
}

}  // namespace gradparity::diagnose
