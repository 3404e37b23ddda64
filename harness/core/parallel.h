// A loop over all cores.
#pragma once

#include <cstddef>
#include <functional>

namespace gradparity::inline core {

// Calls `work(i)` for each i below `count`, on whatever cores are free, and waits for all; loops may nest. If calls
// throw, the exception of the lowest index is rethrown. GRADPARITY_THREADS limits the number of threads that work.
void parallel_for(std::size_t count, const std::function<void(std::size_t)>& work);

}  // namespace gradparity::inline core
