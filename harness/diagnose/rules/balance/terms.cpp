// A gradient lacks what autograd produced, on all ranks or some, or still holds the previous step's.

#include "harness/compare/pursuit.h"
#include "harness/diagnose/rules/balance/rules.h"

namespace gradparity::diagnose::rules::balance {
namespace {

Finding lost(Strings keys, const char* how, const std::set<int>& ranks, const Step& step) {
  Finding finding{.cause = Cause::missing_gradient,
                  .tensors = std::move(keys),
                  .notes = {"autograd produced contributions to each"}};
  finding.message = fmt::format("{} {}{}", with_verb(finding.tensors.size(), "gradient", "is", "are"), how,
                                place_on(ranks, step, finding));
  finding.help =
      "look for a reduction hook that never ran, or for what clears these gradients before the optimizer steps";
  return finding;
}

// The multiple of the previous step's gradient that stayed. A clip or a sum over replicas makes it other than 1.
std::optional<double> share_kept(const SumCheck& check, const Step& previous) {
  if (check.elements() < margin::kLeastInDoubt) return std::nullopt;
  const TensorPtr old = whole_tensor(&previous, check.key, check.gradient->shape());
  if (!old) return std::nullopt;
  const Buckets now = worst_copy(check), before = old->sketch(check.copies[check.worst].copy).buckets;
  const compare::Fitted fitted =
      compare::pursue({now.begin(), now.end()}, {{check.sum.begin(), check.sum.end()}, {before.begin(), before.end()}},
                      {.given = 1, .most = 1});
  const double kept = fitted.weights[1] * moments_of(before, before).norm();
  const double allowed = check.limit * (std::abs(fitted.weights[0]) + kept / check.seen.partial);
  const bool fits = fitted.residuals.back() <= std::min(allowed, margin::kWellExplained * fitted.residuals[0]);
  return kept > 0 && fits ? std::optional(fitted.weights[1]) : std::nullopt;
}

}  // namespace

Answer absent(const Question& asked) {
  Strings keys;
  std::set<int> ranks;
  std::size_t zeros = 0;
  for (const SumCheck* check : asked.unbalanced) {
    std::set<int> own(check->lacking.begin(), check->lacking.end());
    if (check->gradient && own.empty()) {
      // A replica that was never summed may be zero too, but then the others are not right.
      bool others_right = true;
      for (const Proportion& copy : check->copies) {
        const bool zero = copy.factor == 0 && copy.residual == 0;
        if (zero) own.merge(holders_of(*check, copy.copy));
        others_right = others_right && (zero || check->distance_of(copy, asked.balance().factor) <= check->allowed);
      }
      if (own.empty() || !others_right) continue;
      ++zeros;
    }
    keys.push_back(check->key);
    ranks.merge(own);
  }
  if (keys.empty()) return std::nullopt;
  return lost(keys, how_missing(zeros, keys.size()), ranks, asked.step());
}

// What the other shards hold is right, so it is at right angles to what is missing.
Answer zero_shards(const Question& asked) {
  const auto explained = explain_each(asked.unbalanced, [&](const SumCheck& check) -> std::optional<std::set<int>> {
    std::set<int> ranks;
    for (const auto& part : check.gradient->sketch_parts(check.copies[check.worst].copy)) {
      if (part.sums.peak == 0) ranks.insert(part.ranks.begin(), part.ranks.end());
    }
    const Buckets held = worst_copy(check);
    const Proportion sum = proportion_of(check.sum, held);
    const double length = moments_of(held, held).norm();
    const auto is_right = [&](double factor) {
      return std::abs(sum.factor - 1 / factor) * length <= NoiseModel::sketch_leak() * sum.residual + check.limit;
    };
    const bool fits = is_right(asked.balance().factor) || is_right(asked.balance().usual);
    return !ranks.empty() && fits ? std::optional(ranks) : std::nullopt;
  });
  if (explained.empty()) return std::nullopt;
  // An embedding's shards may be zero on purpose, so the ranks that all gradients share say more.
  std::set<int> everywhere = explained[0].second, anywhere;
  for (const auto& [check, ranks] : explained) {
    std::erase_if(everywhere, [&](int rank) { return !ranks.contains(rank); });
    anywhere.insert(ranks.begin(), ranks.end());
  }
  return lost(keys_of(explained), "all zero", everywhere.empty() ? anywhere : everywhere, asked.step());
}

// What is left beside the sum of the contributions is the previous step's gradient.
Answer stale(const Question& asked) {
  if (asked.previous() == nullptr) return std::nullopt;
  const auto explained =
      explain_each(asked.unbalanced, [&](const SumCheck& check) { return share_kept(check, *asked.previous()); });
  if (explained.empty()) return std::nullopt;
  return Finding{
      .cause = Cause::stale_gradient,
      .tensors = keys_of(explained),
      .message = with_verb(explained.size(), "gradient", "still holds", "still hold") + " the previous step's",
      .notes = {fmt::format("{} is this step's gradient plus {:.3g} times that of step {}", explained[0].first->key,
                            explained[0].second, asked.previous()->number())}};
}

}  // namespace gradparity::diagnose::rules::balance
