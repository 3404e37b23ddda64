#include "harness/diagnose/wording.h"

#include <algorithm>

namespace gradparity::diagnose {

std::string against_bound(double error, double bound) {
  return fmt::format("error {}, bound {}", scientific(error), scientific(bound));
}

std::string against_bound(const Comparison& tensor) { return against_bound(tensor.error(), tensor.bound()); }

const Comparison& worst_of(const Suspects& suspects) {
  return *std::ranges::max(suspects, {}, [](const Comparison* tensor) {
    const double ratio = tensor->distance == 0 ? 0 : tensor->distance / tensor->allowed;
    return std::isnan(ratio) ? HUGE_VAL : ratio;
  });
}

std::string with_verb(std::size_t count, std::string_view noun, std::string_view one, std::string_view many) {
  return fmt::format("{} {}", counted(count, noun), count == 1 ? one : many);
}

std::string name_axes(const AxisNames& axes) {
  return fmt::format("{} {}", axes.size() == 1 ? "axis" : "axes", fmt::join(axes, " and "));
}

std::vector<AxisNames> subsets_of(const AxisNames& axes) {
  std::vector<AxisNames> subsets;
  if (axes.size() > 6) {
    for (const std::string& axis : axes) subsets.push_back({axis});
    subsets.push_back(axes);
    return subsets;
  }
  for (unsigned chosen = 1; chosen < 1U << axes.size(); ++chosen) {
    AxisNames& subset = subsets.emplace_back();
    for (std::size_t a = 0; a < axes.size(); ++a) {
      if ((chosen >> a & 1U) != 0) subset.push_back(axes[a]);
    }
  }
  std::ranges::stable_sort(subsets, {}, &AxisNames::size);
  return subsets;
}

std::vector<KnownFactor> known_factors(const Step& step) {
  std::vector<KnownFactor> factors;
  const auto add = [&](double size, const std::string& what) {
    factors.push_back({size, what});
    factors.push_back({1 / size, "1 over " + what});
  };
  for (const AxisNames& axes : subsets_of(step.axes())) add(step.mesh().size(axes), "the size of " + name_axes(axes));
  if (step.microbatches() > 1) add(static_cast<double>(step.microbatches()), "the number of microbatches");
  return factors;
}

}  // namespace gradparity::diagnose
