// A gradient that the reference has is absent or all zero, on some ranks or on all.

#include <algorithm>
#include <set>

#include "harness/diagnose/rules/rule.h"

namespace gradparity::diagnose::rules {
namespace {

// Under ZeRO-2 every rank holds the weights whole, and only its share of the gradients. The shares may well end
// between two parameters, and then every rank has some gradients and no entry for others.
bool shards_gradients_alone(const Step& step) {
  std::set<int> with_some, without_some;
  for (const std::string& key : step.keys(Kind::grad)) {
    std::map<int, Index> weights, held;
    for (const auto& [rank, entry] : step.pieces(sibling(Kind::param, key))) weights[rank] += entry->stored.size();
    for (const auto& [rank, entry] : step.pieces(key)) held[rank] += entry->empty() ? 0 : entry->stored.size();
    for (const auto& [rank, size] : weights) {
      const auto own = held.find(rank);
      if (own == held.end() && size > 0) without_some.insert(rank);
      if (own == held.end() || own->second == 0) continue;
      if (own->second < size) return true;
      with_some.insert(rank);
    }
  }
  return std::ssize(with_some) == step.ranks() && std::ssize(without_some) == step.ranks();
}

// Ranks that say so or, where gradients lie `with_weights`, that hold part of the weight and none of its gradient.
std::set<int> ranks_without(const Step& step, const std::string& key, bool with_weights) {
  std::set<int> ranks;
  for (const auto& [rank, entry] : step.pieces(sibling(Kind::param, key))) {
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
  const std::map<int, double> stored = tensor.tensor->stored_norms(2);
  if (std::ranges::none_of(stored, [](const auto& norm) { return norm.second == 0; })) return {};
  std::set<int> ranks;
  double lost = 0;
  bool everywhere = true, others_match = true;
  for (const auto& [rank, sums] : compare::moments_by_rank(*tensor.tensor, tensor.baseline())) {
    const bool zeros = stored.at(rank) == 0;
    everywhere = everywhere && zeros;
    others_match = others_match && (zeros || sums.distance() <= tensor.allowed);
    if (!zeros || sums.bb == 0) continue;
    ranks.insert(rank);
    lost += sums.bb;
  }
  // A term of a sum may be zero, as may a replica that was never summed: then the others make up for it.
  const bool shared = tensor.tensor->layout().copies > 1 || tensor.tensor->layout().pending;
  const bool counts = everywhere || !shared || others_match;
  return counts && std::sqrt(lost) > margin::kExplained * tensor.distance ? ranks : std::set<int>{};
}

}  // namespace

Answer missing_gradient(const Question& asked) {
  const Evidence& evidence = asked.evidence;
  // What an aborted step lacks it never got to, and a skipped one may have dropped.
  if (evidence.aborted() || (evidence.skipped() && asked.tensors.empty())) return std::nullopt;
  std::map<std::string, const Comparison*> compared;
  for (const Comparison& tensor : evidence.gradients) compared[tensor.key] = &tensor;
  std::map<std::string, const Comparison*> suspects;
  for (const Comparison* tensor : asked.suspects) suspects[tensor->key] = tensor;
  const Step& candidate = evidence.candidate();
  Finding finding{.cause = Cause::missing_gradient};
  std::set<int> ranks;
  std::size_t zeros = 0;
  const bool has_experts = std::ranges::any_of(candidate.mesh().axes, &Axis::experts);
  const bool with_weights = !shards_gradients_alone(candidate);
  for (const std::string& key : evidence.reference().keys(Kind::grad)) {
    if (evidence.overrides.ignores(key) || candidate.was_not_stepped(capture::name_in(key))) continue;
    // An expert that got no token has a gradient of zeros or none, as the kernel pleases.
    if (!candidate.has(key) && has_experts &&
        whole_tensor(&evidence.reference(), key, evidence.reference().shape(key))->norm(0, 2) == 0)
      continue;
    std::set<int> lost = ranks_without(candidate, key, with_weights);
    if (lost.empty() && compared.contains(key) && compared[key]->tensor->layout().complete) {
      if (suspects.contains(key)) lost = ranks_with_zeros(*suspects[key]);
      if (lost.empty()) continue;
      ++zeros;
    }
    finding.tensors.push_back(key);
    ranks.merge(lost);
  }
  const std::size_t count = finding.tensors.size();
  if (count == 0) return std::nullopt;
  finding.message = fmt::format("{} {}", with_verb(count, "gradient", "is", "are"), how_missing(zeros, count));
  finding.message += place_on(ranks, candidate, finding);
  finding.notes.push_back(
      fmt::format("the reference has {}", counted(evidence.reference().keys(Kind::grad).size(), "gradient")));
  return finding;
}

}  // namespace gradparity::diagnose::rules
