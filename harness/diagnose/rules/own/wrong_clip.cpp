#include <algorithm>

#include "harness/diagnose/rules/rule.h"

namespace gradparity::diagnose::rules::own {
namespace {

// The ranks multiplied their gradients by different coefficients, which no clip by one norm does.
Answer unequal_coefficients(const Step& step, const Comparisons& clipped) {
  std::map<int, std::pair<double, double>> ranges;  // of each rank's coefficients
  double allowed = 0;
  for (const Comparison& tensor : clipped) {
    const TensorPtr gradient = whole_tensor(&step, sibling(Kind::grad, tensor.key), tensor.tensor->shape());
    if (!gradient) continue;
    allowed =
        std::max(allowed, margin::kSameNumber + 2 * margin::kOneOperation * unit_roundoff(step.dtype(tensor.key)));
    const std::map<int, double> after = tensor.tensor->stored_norms(2);
    for (const auto& [rank, before] : gradient->stored_norms(2)) {
      if (!(before > 0) || !after.contains(rank)) continue;
      const double factor = after.at(rank) / before;
      auto& [least, most] = ranges.try_emplace(rank, factor, factor).first->second;
      std::tie(least, most) = std::pair(std::min(least, factor), std::max(most, factor));
    }
  }
  // A clip by value, or of each tensor by itself, has no one coefficient on any rank.
  const auto uneven = [&](const auto& item) { return !(item.second.second <= item.second.first * (1 + allowed)); };
  if (ranges.size() < 2 || clipped.size() < 2 || std::ranges::any_of(ranges, uneven)) return std::nullopt;
  const auto [low, high] = std::ranges::minmax_element(ranges, {}, [](const auto& item) { return item.second.first; });
  if (high->second.first <= low->second.second * (1 + allowed)) return std::nullopt;

  Finding finding{.cause = Cause::wrong_clip_norm, .axis = axis_between(step, low->first, high->first)};
  for (const Comparison& tensor : clipped) finding.tensors.push_back(tensor.key);
  finding.message = fmt::format("the ranks of axis {} clipped by different coefficients, as by their own shards' norms",
                                *finding.axis);
  finding.notes.push_back(fmt::format("rank {} multiplied by {:.7g}, and rank {} by {:.7g}", low->first,
                                      low->second.first, high->first, high->second.first));
  return finding;
}

}  // namespace

Answer wrong_clip(const Question& asked) {
  const ClipAudit& audit = asked.evidence.clipping.audit;
  const bool knows_threshold = !asked.step().first().clips.empty();
  Answer found =
      wrong_norm_or_coefficient(asked.step(), audit.norms, knows_threshold ? failing(audit.clipped) : Selection{});
  return found || knows_threshold ? found : unequal_coefficients(asked.step(), audit.clipped);
}

}  // namespace gradparity::diagnose::rules::own
