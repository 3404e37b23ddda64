// Replicas differ along an axis, and only together make the sum of the contributions.

#include <algorithm>

#include "harness/diagnose/rules/balance/rules.h"

namespace gradparity::diagnose::rules::balance {
namespace {

struct Repair {
  AxisNames axes;
  double left = 0;  // relative
};

std::optional<Repair> find_repair(const SumCheck& check, const Step& step) {
  const auto proportional = [&](const Proportion& copy) { return check.is_proportional(copy); };
  // Replicas that are each a multiple of the sum were synced. Any two numbers are in proportion, though.
  if (check.copies.size() == 1 || (check.elements() > 1 && std::ranges::all_of(check.copies, proportional)))
    return std::nullopt;
  const AxisNames axes = disagreeing_axes(*check.gradient, step, margin::kNoticeable * check.allowed);
  for (const AxisNames& subset : subsets_of(step.mesh().wide(axes))) {
    const TensorPtr summed = check.gradient->summed_over(subset);
    double left = 0;
    for (std::size_t k : summed->layout().distinct) {
      const Proportion copy = proportion_of(compare::sketch(*summed, k).buckets, check.sum);
      left = compare::larger(left, copy.residual / std::abs(copy.factor));
    }
    if (left <= check.limit) return Repair{subset, left / check.size};
  }
  return std::nullopt;
}

}  // namespace

Answer unsynced(const Question& asked) {
  const Step& step = asked.step();
  auto explained = explain_each(asked.unbalanced, [&](const SumCheck& check) { return find_repair(check, step); });
  if (explained.empty()) return std::nullopt;
  const auto& [example, repair] = explained[0];
  Finding finding{.cause = Cause::missing_sync, .tensors = keys_of(explained), .axis = repair.axes[0]};
  finding.message = fmt::format("{} never reduced over {}", with_verb(explained.size(), "gradient", "was", "were"),
                                name_axes(repair.axes));
  finding.notes.push_back(
      fmt::format("the {} replicas differ ({}); only together do they make the sum of the contributions",
                  step.mesh().size(repair.axes), describe(*example)));
  finding.evidence = {{"error", example->relative(example->distance)},
                      {"error_when_reduced", repair.left},
                      {"bound", example->relative(example->allowed)}};
  return finding;
}

}  // namespace gradparity::diagnose::rules::balance
