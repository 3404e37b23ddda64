// The ways in which a gradient comes to differ from the sum of its contributions. Each rule names the gradients that
// it explains, or stays silent.
#pragma once

#include "harness/diagnose/evidence/balance.h"
#include "harness/diagnose/rules/rule.h"

namespace gradparity::diagnose::rules::balance {

Rule absent, summed_again, copied_shards, unsynced, stale, scaled, still_scaled, by_microbatch, by_rank,
    by_rank_and_microbatch, zero_shards, narrow, unexplained;

// "imbalance 1.0e-3, bound 2.1e-6"
std::string describe(const SumCheck& check);

Buckets worst_copy(const SumCheck& check);

// The ranks whose replica a copy stands for.
std::set<int> holders_of(const SumCheck& check, std::size_t copy);

// The ranks whose replica is out of balance, if another replica is in it.
std::vector<int> ranks_off_alone(const SumCheck& check, const Balance& balance);

// What `explain` gives for each suspect, where it gives something. It is tried on the largest first, and on the rest
// only if that was of use.
template <class Explain>
auto explain_each(const SumChecks& suspects, const Explain& explain) {
  constexpr std::size_t kProbes = 16;
  using Result = std::invoke_result_t<Explain, const SumCheck&>;
  std::vector<Result> results(suspects.size());
  const std::size_t probes = std::min(kProbes, suspects.size());
  parallel_for(probes, [&](std::size_t i) { results[i] = explain(*suspects[i]); });
  if (std::ranges::any_of(results, &Result::has_value))
    parallel_for(suspects.size() - probes,
                 [&](std::size_t i) { results[probes + i] = explain(*suspects[probes + i]); });
  std::vector<std::pair<const SumCheck*, typename Result::value_type>> explained;
  for (std::size_t i = 0; i < suspects.size(); ++i) {
    if (results[i]) explained.emplace_back(suspects[i], std::move(*results[i]));
  }
  return explained;
}

Strings keys_of(const auto& explained) {
  Strings keys;
  for (const auto& [check, how] : explained) keys.push_back(check->key);
  return keys;
}

// The weights by which `parts`, which add up to `whole`, make `target` to within `allowed`. Few differ from the rest.
// Nothing unless they explain far more than one common weight does.
struct Fit {
  const Buckets &target, &whole;
  Index elements;
  double allowed;
  bool exhaustive = false;  // go on picking within the allowance, for weights that are all to be read
};
std::optional<std::vector<double>> fit_weights(const Fit& fit, const std::vector<Buckets>& parts);

// Divides weights by the one that is right: the balance's factor where one has that, and else the median.
void normalise(std::vector<double>& weights, const Balance& balance);

}  // namespace gradparity::diagnose::rules::balance
