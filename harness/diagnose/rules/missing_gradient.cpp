// A gradient that the reference has is absent or all zero, on some ranks or on all.

#include <algorithm>
#include <set>

#include "harness/diagnose/rules.h"
#include "harness/diagnose/wording.h"

namespace gradparity::diagnose::rules {
namespace {

// Under ZeRO-2 every rank holds the weights whole, and only its share of the gradients.
bool shards_gradients_alone(const Step& step) {
  return std::ranges::any_of(step.keys("grad"), [&](const std::string& key) {
    std::map<int, Index> weights;
    for (const auto& [rank, entry] : step.pieces("param/" + capture::name_in(key)))
      weights[rank] += entry->stored.size();
    std::map<int, Index> held;
    for (const auto& [rank, entry] : step.pieces(key)) held[rank] += entry->empty() ? 0 : entry->stored.size();
    return std::ranges::any_of(held,
                               [&](const auto& item) { return item.second > 0 && item.second < weights[item.first]; });
  });
}

// Ranks that say so or, where gradients lie `with_weights`, that hold part of the weight and none of its gradient.
std::set<int> ranks_without(const Step& step, const std::string& key, bool with_weights) {
  std::set<int> ranks;
  for (const auto& [rank, entry] : step.pieces("param/" + capture::name_in(key))) {
    if (with_weights && !entry->empty()) ranks.insert(rank);
  }
  for (const auto& [rank, entry] : step.pieces(key)) {
    if (entry->absent) ranks.insert(rank);
    if (!entry->empty()) ranks.erase(rank);
  }
  return ranks;
}

// Ranks that hold only zeros where the reference has more than the allowance, if that is most of the difference.
std::set<int> ranks_with_zeros(const Comparison& tensor) {
  std::map<int, compare::Moments> by_rank;
  for (const capture::Block& block : tensor.view.blocks()) {
    by_rank[block.rank] +=
        compare::measure(Field(tensor.view.shape(), {block}).crop(block.box), tensor.baseline().crop(block.box));
  }
  std::set<int> ranks;
  double lost = 0;
  for (const auto& [rank, sums] : by_rank) {
    if (sums.aa != 0 || sums.bb == 0) continue;
    ranks.insert(rank);
    lost += sums.bb;
  }
  // A term of a sum may be zero, as may a replica that was never summed: then the others make up for it.
  const bool shared =
      tensor.view.copies() > 1 || tensor.view.cells().empty() || tensor.view.cells()[0].terms.size() > 1;
  const bool everywhere = std::ranges::all_of(by_rank, [](const auto& item) { return item.second.aa == 0; });
  const auto as_expected = [&](const auto& item) {
    return item.second.aa == 0 || item.second.distance() <= tensor.allowed;
  };
  const bool counts = everywhere || !shared || std::ranges::all_of(by_rank, as_expected);
  return counts && std::sqrt(lost) > tensor.distance / 2 ? ranks : std::set<int>{};
}

}  // namespace

Answer missing_gradient(const Evidence& evidence, const Suspects& suspects) {
  const Step& candidate = evidence.candidate();
  Finding finding{.cause = "missing_gradient"};
  std::set<int> ranks;
  std::size_t zeros = 0;
  const bool with_weights = !shards_gradients_alone(candidate);
  for (const std::string& key : evidence.reference().keys("grad")) {
    if (evidence.overrides.ignores(key)) continue;
    std::set<int> lost = ranks_without(candidate, key, with_weights);
    if (lost.empty() && candidate.has(key) && TensorView(candidate, key).complete()) {
      const auto suspect = std::ranges::find(suspects, key, &Comparison::key);
      if (suspect != suspects.end()) lost = ranks_with_zeros(**suspect);
      if (lost.empty()) continue;
      ++zeros;
    }
    finding.tensors.push_back(key);
    ranks.merge(lost);
  }
  const std::size_t count = finding.tensors.size();
  if (count == 0) return std::nullopt;
  finding.message = fmt::format("{} {}", with_verb(count, "gradient", "is", "are"),
                                zeros == 0       ? "absent"
                                : zeros == count ? "all zero"
                                                 : "absent or all zero");
  if (!ranks.empty() && std::ssize(ranks) < candidate.ranks()) {
    finding.message += " on " + list_ranks({ranks.begin(), ranks.end()});
    if (ranks.size() == 1) finding.rank = *ranks.begin();
  }
  finding.notes.push_back(
      fmt::format("the reference has {}", counted(evidence.reference().keys("grad").size(), "gradient")));
  return finding;
}

}  // namespace gradparity::diagnose::rules
