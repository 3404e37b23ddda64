#include "harness/diagnose/evidence/restored.h"

#include <algorithm>
#include <fmt/format.h>

#include "harness/core/parallel.h"

namespace gradparity::diagnose::evidence {
namespace {

struct Outcome {
  double error = 0, bound = 0;
  std::string how;  // empty if it came back
};

double size_of(const Tensor& tensor, std::size_t copy) { return std::sqrt(compare::moments(tensor.copy(copy), {}).aa); }

// The furthest that one of these copies is from the nearest of the others, relatively.
double furthest(const Tensor& own, const std::vector<std::size_t>& copies, const Tensor& other) {
  double worst = 0;
  for (std::size_t copy : copies) {
    double nearest = HUGE_VAL;
    for (std::size_t k : other.layout().distinct) {
      const Moments sums = compare::moments(own.copy(copy), other.copy(k));
      nearest = std::fmin(nearest, sums.dd == 0 ? 0 : sums.distance() / std::sqrt(std::max(sums.aa, sums.bb)));
    }
    worst = std::max(worst, nearest);
  }
  return worst;
}

// Replicas that were alike must all come back. Of buffers that were not, such as a normalisation's statistics, the
// first is enough. Of an optimizer's state each that is not zero is wanted, as it may be the one that counts.
Outcome outcome_of(const Step& before, const Step& after, const std::string& key) {
  const TensorPtr saved = whole_tensor(&before, key, before.shape(key));
  if (!saved) return {};
  const bool is_buffer = capture::kind(key) == Kind::buffer;
  std::vector<std::size_t> wanted = is_buffer ? std::vector<std::size_t>{0} : saved->layout().distinct;
  std::erase_if(wanted, [&](std::size_t copy) { return size_of(*saved, copy) == 0; });
  const TensorPtr loaded = after.has(key) ? whole_tensor(&after, key, saved->shape()) : nullptr;
  // What is no part of the model may not have been made yet.
  if (!loaded) return is_buffer || wanted.empty() ? Outcome{} : Outcome{1, 0, "is missing"};
  Outcome outcome{.error = furthest(*saved, wanted, *loaded),
                  .bound = margin::kOneOperation * std::max(saved->layout().resolution, loaded->layout().resolution)};
  if (saved->layout().distinct.size() == 1)
    outcome.error = std::max(outcome.error, furthest(*loaded, loaded->layout().distinct, *saved));
  std::vector<int> ranks;
  if (before.mesh() == after.mesh() && !is_buffer && !wanted.empty())
    std::ranges::set_difference(before.holders(key), after.holders(key), std::back_inserter(ranks));
  if (!ranks.empty()) return {1, 0, "is missing on " + list_ranks(ranks)};
  if (outcome.error <= outcome.bound) return outcome;
  const bool is_rounded = loaded->size() > 1 && outcome.error <= unit_roundoff(DType::bf16);
  outcome.how = size_of(*loaded, 0) == 0 ? "is zero"
                                         : fmt::format("differs by {}{}", scientific(outcome.error),
                                                       is_rounded ? ", as if it had been rounded" : "");
  if (loaded->layout().distinct.size() > saved->layout().distinct.size()) outcome.how += ", and between the ranks";
  return outcome;
}

}  // namespace

Restored compare_restored(const Step& before, const Step& after, std::string_view prefix, const Overrides& overrides) {
  Strings keys = before.keys();
  std::erase_if(keys, [&](const std::string& key) { return !key.starts_with(prefix) || overrides.ignores(key); });
  std::vector<Outcome> outcomes(keys.size());
  parallel_for(keys.size(), [&](std::size_t i) { outcomes[i] = outcome_of(before, after, keys[i]); });
  Restored found;
  for (std::size_t i = 0; i < keys.size(); ++i) {
    const auto& [error, bound, how] = outcomes[i];
    const bool is_allowed = error <= overrides.bound(keys[i]).value_or(-1);
    found.results.push_back({before.number(), keys[i], error, bound, how.empty() || is_allowed});
    if (!found.results.back().ok) found.lost.emplace_back(keys[i], how);
  }
  return found;
}

bool is_alike_on_all_ranks(const Step& step, const std::string& key) {
  const TensorPtr tensor = step.has(key) ? whole_tensor(&step, key, step.shape(key)) : nullptr;
  return tensor && tensor->layout().distinct.size() == 1;
}

}  // namespace gradparity::diagnose::evidence
