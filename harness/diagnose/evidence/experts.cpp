#include "harness/diagnose/evidence/experts.h"

#include <algorithm>
#include <set>

namespace gradparity::diagnose::evidence {

// Experts have a key each, or are stacked along the first dimension of one.
bool is_dealt_out(const capture::Step& step, const std::string& key, std::size_t axis) {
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
