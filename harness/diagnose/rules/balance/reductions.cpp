// A gradient was reduced once too few, or once too often.

#include <algorithm>

#include "harness/diagnose/rules/balance/rules.h"
#include "harness/diagnose/rules/rule.h"
#include "harness/diagnose/trace.h"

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
      const Proportion copy = proportion_of(summed->sketch(k).buckets, check.sum);
      left = compare::larger(left, copy.residual / std::abs(copy.factor));
    }
    if (left <= check.limit) return Repair{subset, left / check.size};
  }
  return std::nullopt;
}

// Two ranks whose shards lie in different places and begin alike.
std::optional<std::pair<int, int>> find_repeated_values(const SumCheck& check) {
  const std::vector<compare::Shard> shards = check.gradient->shards();
  std::map<std::vector<double>, const compare::Shard*> by_head;
  for (const compare::Shard& shard : shards) {
    std::vector<double> head;
    for (Index i = 0; i < std::min(capture::kHead, shard.values.size()); ++i) head.push_back(shard.values[i]);
    // Zeros and constants are alike everywhere.
    if (std::ssize(std::set(head.begin(), head.end())) < margin::kLeastRecurring) continue;
    const compare::Shard& other = *by_head.try_emplace(std::move(head), &shard).first->second;
    if (other.rank != shard.rank && (other.box != shard.box || other.flat != shard.flat))
      return {{other.rank, shard.rank}};
  }
  return std::nullopt;
}

}  // namespace

// Replicas differ along an axis, and only together make the sum of the contributions.
Answer unsynced(const Question& asked) {
  auto explained =
      explain_each(asked.unbalanced, [&](const SumCheck& check) { return find_repair(check, asked.step()); });
  if (explained.empty()) return std::nullopt;
  const auto& [example, repair] = explained[0];
  Finding finding{.cause = Cause::missing_sync, .tensors = keys_of(explained), .axis = repair.axes[0]};
  finding.message = fmt::format("{} never reduced over {}", with_verb(explained.size(), "gradient", "was", "were"),
                                name_axes(repair.axes));
  finding.notes.push_back(fmt::format("the {} replicas differ ({}); each holds only a part of the gradient",
                                      asked.step().mesh().size(repair.axes), describe(*example)));
  finding.evidence = {{"error", example->relative(example->distance)},
                      {"error_when_reduced", repair.left},
                      {"bound", example->relative(example->allowed)}};
  return finding;
}

// A second sum of all gradients is a common factor, so this asks of every sum check, and not of the suspects alone.
Answer summed_again(const Question& asked) {
  const auto twice = reduced_twice(asked.step());
  if (!twice) return std::nullopt;
  const std::set<std::string> listed(twice->keys.begin(), twice->keys.end());
  const std::vector<double> sizes = second_sums(asked.step(), twice->axis);
  const auto too_large = [&](const SumCheck& check) {
    const double unit = check.ok ? asked.balance().usual : asked.balance().factor;
    const auto by = [&](double size) { return check.distance_at(size * unit) <= size * std::abs(unit) * check.limit; };
    return listed.contains(check.key) && !check.negligible() && std::ranges::any_of(sizes, by);
  };
  Answer finding = twice_in_trace(asked.step(), std::ranges::any_of(asked.balance().checks, too_large));
  if (!finding) return std::nullopt;
  std::erase_if(finding->tensors, [&](const std::string& key) { return asked.evidence.overrides.ignores(key); });
  if (!asked.balance().checks.empty()) finding->stage = Stage::balance;
  return finding->tensors.empty() ? std::nullopt : finding;
}

// Different shards hold the same values.
Answer copied_shards(const Question& asked) {
  const auto explained = explain_each(asked.unbalanced, find_repeated_values);
  if (explained.empty()) return std::nullopt;
  const auto [first, second] = explained[0].second;
  Finding finding{.cause = Cause::double_reduction,
                  .tensors = keys_of(explained),
                  .axis = axis_between(asked.step(), first, second)};
  finding.message = fmt::format("the shards of {} were reduced again over axis {}",
                                counted(explained.size(), "gradient"), *finding.axis);
  finding.notes.push_back(fmt::format("different shards hold the same values, as on ranks {} and {}", first, second));
  return finding;
}

}  // namespace gradparity::diagnose::rules::balance
