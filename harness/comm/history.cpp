#include "harness/comm/history.h"

#include <algorithm>
#include <fmt/format.h>
#include <fmt/ranges.h>
#include <numeric>

#include "harness/core/text.h"

namespace gradparity::comm {
namespace {

std::string wording(const Request& request) {
  std::string text = describe(request.call);
  if (request.call.microbatch) text += fmt::format(" of microbatch {}", *request.call.microbatch);
  if (request.call.op == "broadcast") text += fmt::format(", from root {}", request.root);
  return text;
}

}  // namespace

History::History(Mesh mesh) : mesh_(std::move(mesh)), entries_(mesh_.size()) {}

void History::called(int rank, const Request& request) {
  const Collective& call = request.call;
  Request kind{{call.op, call.reduce, call.dtype, call.axes, 0, call.phase, call.microbatch}, request.root};
  const auto [found, fresh] = kind_by_name_.try_emplace(wording(kind), kinds_.size());
  if (fresh) kinds_.push_back(std::move(kind));
  entries_[rank].push_back({found->second, call.elements.value_or(0)});
}

void History::finished(int rank) { entries_[rank].emplace_back(); }

History::Camps History::camps_at(std::size_t position, const std::vector<int>& ranks, bool by_size) const {
  Camps camps;
  for (const int rank : ranks) {
    if (position >= entries_[rank].size()) continue;
    const Entry& entry = entries_[rank][position];
    camps[{entry.kind, by_size ? entry.elements : 0}].push_back(rank);
  }
  return camps;
}

std::string History::deed(std::size_t position, const std::vector<int>& ranks) const {
  const Entry& entry = entries_[ranks.front()][position];
  if (entry.kind == kEnd) return list_ranks(ranks) + " had finished";
  Request request = kinds_[entry.kind];
  request.call.elements = entry.elements;
  return fmt::format("{} called {}", list_ranks(ranks), wording(request));
}

Failure History::verdict(std::size_t position, const Camps& camps, const Camps& everyone) const {
  // An even split is settled by the rest of the mesh, and then against whoever left early.
  const auto weight = [&](const Camps::value_type& camp) {
    return std::tuple(camp.second.size(), everyone.at(camp.first).size(), camp.first.kind != kEnd);
  };
  const auto& most = *std::ranges::max_element(camps, {}, weight);
  const bool even = std::ranges::count(camps, weight(most), weight) > 1;
  Failure failure{.kind = Failure::Kind::mismatch};
  Strings deeds;
  for (const auto& camp : camps) {
    if (!even && &camp == &most) continue;
    failure.culprits.insert(failure.culprits.end(), camp.second.begin(), camp.second.end());
    deeds.push_back(deed(position, camp.second));
  }
  std::ranges::sort(failure.culprits);
  std::ranges::sort(deeds);
  failure.message = fmt::format("at collective {}, {}", position + 1, fmt::join(deeds, " and "));
  failure.message += even ? "; neither side is a majority" : ", while " + deed(position, most.second);
  return failure;
}

Failure History::blame() const {
  std::vector<int> all(entries_.size());
  std::iota(all.begin(), all.end(), 0);
  for (std::size_t position = 0;; ++position) {
    const Camps kinds = camps_at(position, all, false);
    if (kinds.empty()) return {Failure::Kind::mismatch, all, "the ranks wait for each other"};
    if (kinds.size() > 1) return verdict(position, kinds, kinds);
    const Camps sizes = camps_at(position, all, true);
    if (sizes.size() == 1) continue;
    for (const int rank : kinds.begin()->second) {
      const AxisNames& axes = kinds_[kinds.begin()->first.kind].call.axes;
      const Camps in_group = camps_at(position, mesh_.group_of(rank, axes), true);
      if (in_group.size() > 1) return verdict(position, in_group, sizes);
    }
  }
}

}  // namespace gradparity::comm
