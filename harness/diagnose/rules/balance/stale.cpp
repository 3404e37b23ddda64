// What is left beside the sum of the contributions is the previous step's gradient.

#include "harness/compare/pursuit.h"
#include "harness/diagnose/rules/balance/rules.h"

namespace gradparity::diagnose::rules::balance {
namespace {

// The multiple of it that stayed, which a clip or a sum over replicas makes other than 1.
std::optional<double> share_kept(const SumCheck& check, const Step& previous) {
  if (check.elements() < margin::kLeastInDoubt) return std::nullopt;
  const TensorPtr old = whole_tensor(&previous, check.key, check.gradient->shape());
  if (!old) return std::nullopt;
  const Buckets now = worst_copy(check), before = compare::sketch(*old, check.copies[check.worst].copy).buckets;
  const compare::Fitted fitted =
      compare::pursue({now.begin(), now.end()}, {{check.sum.begin(), check.sum.end()}, {before.begin(), before.end()}},
                      {.given = 1, .most = 1});
  const double kept = fitted.weights[1] * moments_of(before, before).norm();
  const double allowed = check.limit * (std::abs(fitted.weights[0]) + kept / check.seen.partial);
  const bool fits = fitted.residuals.back() <= std::min(allowed, margin::kWellExplained * fitted.residuals[0]);
  return kept > 0 && fits ? std::optional(fitted.weights[1]) : std::nullopt;
}

}  // namespace

Answer stale(const Question& asked) {
  if (asked.previous() == nullptr) return std::nullopt;
  const auto explained =
      explain_each(asked.unbalanced, [&](const SumCheck& check) { return share_kept(check, *asked.previous()); });
  if (explained.empty()) return std::nullopt;
  return Finding{
      .cause = Cause::stale_gradient,
      .tensors = keys_of(explained),
      .message = with_verb(explained.size(), "gradient", "still holds", "still hold") + " the previous step's",
      .notes = {fmt::format("beside its contributions, {} has {:.3g} times its gradient of step {}",
                            explained[0].first->key, explained[0].second, asked.previous()->number())}};
}

}  // namespace gradparity::diagnose::rules::balance
