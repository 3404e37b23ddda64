#include "harness/compare/bits.h"

#include <algorithm>
#include <cmath>

#include "harness/compare/measure.h"

namespace gradparity::compare {

Sample sample(const capture::Field& field, bool as_stored) {
  constexpr Index kWindows = 16, kWidth = 64;
  std::vector<capture::Block> blocks = field.blocks();
  for (capture::Block& block : blocks) block.scale = as_stored ? 1 : block.scale;
  const Field source(field.shape(), std::move(blocks), field.tiled());
  Sample found;
  for (Index w = 0; w < kWindows; ++w) {
    const Range part = balanced(field.size(), kWindows, w);
    for (double value : read(source, {part.begin, std::min(part.end, part.begin + kWidth)})) {
      ++found.read;
      if (value != 0 && std::isfinite(value)) found.values.push_back(value);
    }
  }
  return found;
}

bool starts_exact(const capture::Field& field, DType type) {
  bool exact = true;
  field.for_each_run({0, std::min<Index>(field.size(), 8)}, [&](const capture::Run& run) {
    for (Index i = 0; i < run.count; ++i) {
      const double value = load(run.data + i * size_of(run.block.dtype), run.block.dtype);
      exact = exact && (!std::isfinite(value) || round_to(type, value) == value);
    }
  });
  return exact;
}

Index count_exact(const std::vector<double>& values, DType type, double factor, DType stored) {
  const double slack = factor == 1 ? 0 : 4 * unit_roundoff(stored);
  return std::ranges::count_if(values, [&](double value) {
    return std::abs(round_to(type, value * factor) - value * factor) <= slack * std::abs(value * factor);
  });
}

GridCount count_on_fp16_grid(const std::vector<double>& values, DType wide) {
  const double limit = std::min(0x1p-14, 0x1p-26 / unit_roundoff(wide));
  GridCount count;
  for (double value : values) {
    if (std::abs(value) >= limit) continue;
    ++count.small;
    count.on_grid += value * 0x1p24 == std::floor(value * 0x1p24) ? 1 : 0;
  }
  return count;
}

}  // namespace gradparity::compare
