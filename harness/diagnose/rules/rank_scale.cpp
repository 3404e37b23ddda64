// All that some ranks hold is off by a factor which is too near 1 to show in any one tensor.

#include "harness/diagnose/rules/rule.h"
#include "harness/noise/quantiles.h"

namespace gradparity::diagnose::rules {

Answer rank_scale(const Question& asked) {
  const Scales& scale = asked.evidence.scale;
  if (!asked.suspects.empty() || asked.tensors.empty()) return std::nullopt;
  std::vector<int> ranks;
  std::vector<double> guilty, others;
  for (const auto& [rank, own] : scale.by_rank) {
    (own.ok ? others : guilty).push_back(own.factor);
    if (!own.ok) ranks.push_back(rank);
  }
  // A factor common to all ranks passes the bounds of some before those of others.
  if (ranks.empty() ||
      (!scale.common.ok && (others.empty() || std::abs(noise::median(others) - 1) > scale.common.bound)))
    return std::nullopt;
  Selection scaled = asked.tensors;
  std::erase_if(scaled, [](const Comparison* tensor) { return tensor->negligible() || tensor->overridden; });
  return scale_finding(asked.evidence.candidate(), noise::median(guilty), scale.common.bound, keys_of(scaled), ranks);
}

}  // namespace gradparity::diagnose::rules
