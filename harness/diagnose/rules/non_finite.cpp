// The first NaN or infinity.

#include "harness/diagnose/rules/rule.h"

namespace gradparity::diagnose::rules {

Answer first_non_finite(const std::string& key, const Tensor& tensor, const Values* expected) {
  for (std::size_t k : tensor.layout().distinct) {
    const auto found = tensor.first_non_finite(k, expected);
    if (!found) continue;
    Finding finding{.cause = Cause::non_finite, .tensors = {key}, .rank = found->rank};
    finding.message = fmt::format("the first {} is in {}, on rank {}", std::isnan(found->value) ? "NaN" : "infinity",
                                  key, found->rank);
    if (tensor.size() > 1 && found->at >= 0)
      finding.notes.push_back("at element " + to_string(unravel(found->at, tensor.shape())));
    if (capture::has_rows(capture::kind(key))) finding.module = capture::name_in(key);
    return finding;
  }
  return std::nullopt;
}

Answer non_finite(const Question& asked) {
  for (const Comparison* tensor : asked.suspects) {
    if (std::isfinite(tensor->distance + tensor->spread)) continue;
    const bool masked = capture::may_be_masked(tensor->kind());
    Answer finding = first_non_finite(tensor->key, *tensor->tensor, masked ? &tensor->reference : nullptr);
    if (!finding) continue;
    if (const auto skipped = asked.evidence.candidate().skipped(); !skipped.empty() && !asked.evidence.skipped()) {
      finding->notes.push_back(skipped_alone(skipped, "update"));
    }
    if (!masked && !std::isfinite(compare::moments(tensor->reference, {}).aa))
      finding->notes.emplace_back("the reference is not finite there either");
    return finding;
  }
  return std::nullopt;
}

// A logged norm is a NaN or an infinity.
Answer non_finite_norm(const Question& asked) {
  if (asked.evidence.skipped()) return std::nullopt;
  for (const NormAudit& norm : asked.evidence.clipping.audit.norms) {
    if (norm.ok()) continue;
    if (Answer finding = first_non_finite(norm.clip.norm_key, *norm.tensor, nullptr)) return finding;
  }
  return std::nullopt;
}

}  // namespace gradparity::diagnose::rules
