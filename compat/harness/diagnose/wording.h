// Phrases that several rules share.
#pragma once

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "harness/diagnose/comparison.h"

namespace gradparity::diagnose {

// "error 2.1e-2, bound 7.9e-2"
std::string against_bound(double error, double bound);
std::string against_bound(const Comparison& tensor);

// The suspect that is furthest past its bound.
const Comparison& worst_of(const Suspects& suspects);

// "1 gradient was", "4 gradients were"
std::string with_verb(std::size_t count, std::string_view noun, std::string_view one, std::string_view many);

// "axis tp", "axes ddp and fsdp"
std::string name_axes(const AxisNames& axes);

// Every non-empty subset of the axes, smallest first. Of more than six axes, only each alone and all together.
std::vector<AxisNames> subsets_of(const AxisNames& axes);

// A factor that the mesh or the accumulation can produce, and how.
struct KnownFactor {
  double value;
  std::string meaning;
};
std::vector<KnownFactor> known_factors(const Step& step);

}  // namespace gradparity::diagnose
