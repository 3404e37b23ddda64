// The arithmetic of reductions on the host.
#pragma once

#include <cstddef>
#include <span>

#include "harness/comm/communicator.h"

namespace gradparity::comm {

// Folds the inputs, each shaped like `output`, from first to last, rounding to the dtype at every step as a ring on the
// wire does. `output` may be one of them. A NaN wins max and min; integers wrap, and their mean is truncated.
void reduce(std::span<const std::byte* const> inputs, const Buffer& output, Reduce how);

// Turns sums over so many ranks into their means, as `reduce` does.
void average(const Buffer& sums, std::size_t ranks);

}  // namespace gradparity::comm
