// A gradient was reduced once more: its replicas are as many times too large, or different shards hold the same values.

#include <algorithm>

#include "harness/diagnose/rules/balance/rules.h"
#include "harness/diagnose/rules/rule.h"
#include "harness/diagnose/trace.h"

namespace gradparity::diagnose::rules::balance {
namespace {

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
