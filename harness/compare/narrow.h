// The moments of bf16 fields, summed in fp32 for short stretches.
#pragma once

#include "harness/compare/tensor.h"

namespace gradparity::compare {

// Whether every field is bf16 values as they are stored: unscaled, and no sum.
bool all_plain_bf16(const Fields& fields);

// Adds the moments of each pair over this range of such fields. Returns false, and adds nothing, if some value is too
// small or too large to be squared in fp32, or is not finite.
bool add_bf16_moments(const Fields& fields, Range range, const std::vector<Pair>& pairs, Slots& sums);

}  // namespace gradparity::compare
