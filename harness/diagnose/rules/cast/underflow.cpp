// Small values lie on fp16's grid of 2^-24, and the reference's do not.

#include "harness/diagnose/rules/cast/detectors.h"

namespace gradparity::diagnose::rules::cast {

Answer by_underflow(const Question& asked) {
  // Clipped gradients and weights inherit their grid from the gradients.
  if (!is_computed(asked.stage)) return std::nullopt;
  // Values may carry no more bits than the compute dtype has, whatever they are stored in.
  const DType compute = asked.evidence.compute, wide = compute == DType::fp16 ? DType::fp32 : compute;
  Selection underflowed;
  compare::GridCount shown;
  for (const Comparison* each : asked.tensors) {
    const Comparison& tensor = *each;
    if (!asked.evidence.candidate().has(tensor.key) || tensor.overridden) continue;
    const std::vector<double> values = compare::sample(tensor.candidate(), true).values;
    const auto grid = compare::count_on_fp16_grid(values, wide);
    // Where two terms cancel, what is left lies on their grid. In bf16 that is as coarse as fp16's unless the terms are
    // small too, which they are about as often as any value is.
    const double telling = wide == DType::bf16 ? 1.0 * grid.small * grid.small / std::ssize(values) : grid.small;
    if (!(telling >= margin::kLeastOnGrid) || grid.on_grid < grid.small ||
        (tensor.ok && (compute == DType::fp16 || tensor.negligible())))
      continue;
    const auto expected = compare::count_on_fp16_grid(compare::sample(tensor.reference, false).values, wide);
    // Sums of larger values that cancel lie on the grid too, as the reference's share of such values shows.
    const double chance = static_cast<double>(expected.on_grid + 1) / static_cast<double>(expected.small + 2);
    if (2 * chance > 1 || std::pow(chance, grid.small) > margin::kGridChance) continue;
    if (underflowed.empty()) shown = grid;
    underflowed.push_back(each);
  }
  if (underflowed.empty()) return std::nullopt;
  Finding finding = finding_for(
      keys_of(underflowed), "values underflowed in fp16",
      fmt::format(
          "all {} small non-zero values sampled from {} are multiples of 2^-24, and the reference's are not ({})",
          shown.small, underflowed[0]->key, against_bound(*underflowed[0])));
  finding.help =
      "something runs in fp16 without loss scaling: look for an autocast region, whose default is fp16, or a cast";
  return finding;
}

}  // namespace gradparity::diagnose::rules::cast
