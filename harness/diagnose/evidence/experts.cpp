#include "harness/diagnose/evidence/experts.h"

#include <algorithm>
#include <set>

namespace gradparity::diagnose::evidence {

// A rank has several blocks of a fused weight, so it takes all of them to tell a shard from a replica.
bool is_cut(const capture::Step& step, const std::string& key, const std::string& axis) {
  std::map<int, std::set<std::pair<Box, std::optional<Range>>>> blocks;  // by rank
  for (const auto& [rank, entry] : step.pieces(key)) blocks[rank].emplace(entry->box, entry->flat);
  return std::ranges::any_of(blocks, [&](const auto& own) {
    const auto first = blocks.find(step.leader(own.first, {axis}));
    return first != blocks.end() && first->second != own.second;
  });
}

// Experts have a key each, or are stacked along the first dimension of one.
bool is_split_by_expert(const capture::Step& step, const std::string& key, std::size_t axis) {
  std::map<int, std::set<Index>> starts;  // by index on the axis
  for (const auto& [rank, source] : step.contributions(capture::sibling(capture::Kind::grad, key))) {
    const Shape& offset = source->entry.box.offset;
    starts[step.place(rank)[axis]].insert(offset.empty() ? 0 : offset[0]);
  }
  if (starts.size() == 1) {
    const auto there = [&](int rank) { return step.place(rank)[axis] == starts.begin()->first; };
    return std::ranges::all_of(step.holders(key), there);
  }
  return !starts.empty() && starts.begin()->second != starts.rbegin()->second;
}

}  // namespace gradparity::diagnose::evidence
