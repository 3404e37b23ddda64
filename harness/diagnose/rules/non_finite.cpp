// The first NaN or infinity.

#include "harness/diagnose/rules.h"
#include "harness/diagnose/wording.h"

namespace gradparity::diagnose::rules {

Answer non_finite_in(const std::string& key, const TensorView& view, const Field* expected) {
  for (std::size_t k : view.distinct_copies()) {
    const auto found = compare::find_non_finite(view.copy(k), expected);
    if (!found) continue;
    Finding finding{.cause = "non_finite", .tensors = {key}, .rank = found->rank};
    finding.message = fmt::format("the first {} is in {}, on rank {}", std::isnan(found->value) ? "NaN" : "infinity",
                                  key, found->rank);
    if (view.size() > 1) finding.notes.push_back("at element " + to_string(unravel(found->at, view.shape())));
    if (capture::has_rows(capture::kind_of(key))) finding.module = capture::name_in(key);
    return finding;
  }
  return std::nullopt;
}

Answer non_finite(const Evidence& evidence, const Suspects& suspects) {
  for (const Comparison* tensor : suspects) {
    if (std::isfinite(tensor->distance + tensor->spread)) continue;
    const bool masked = may_be_masked(tensor->key);
    Answer finding = non_finite_in(tensor->key, tensor->view, masked ? &tensor->reference : nullptr);
    if (!finding) continue;
    if (const auto skipped = evidence.candidate().skipped(); !skipped.empty() && !evidence.excused) {
      finding->notes.push_back(
          fmt::format("only {} skipped the update; a loss scaler's overflow flag must be shared", list_ranks(skipped)));
    }
    if (!masked && compare::find_non_finite(tensor->reference))
      finding->notes.emplace_back("the reference is not finite there either");
    return finding;
  }
  return std::nullopt;
}

}  // namespace gradparity::diagnose::rules
