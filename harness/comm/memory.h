// How much more memory this process can take.
#pragma once

#include <cstdint>
#include <string>

#include "harness/core/files.h"

namespace gradparity::comm {

struct MemoryRoom {
  std::uint64_t bytes = UINT64_MAX;  // where nothing is known
  std::string limit;                 // what sets it: "the container's memory limit"
};

// The least of the machine's free memory, the room under each enclosing cgroup's limit (v1 or v2), and the room under
// ulimit -v and -d. Page cache counts as free, and swap does not. The first two are split among `sharers` processes.
// `root` is where /proc and /sys are found.
MemoryRoom available_memory(int sharers = 1, const Path& root = "/");

}  // namespace gradparity::comm
