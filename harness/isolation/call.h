// A system call of the job. Both the supervisor and the preloaded library use this.
#pragma once

#include <array>
#include <cstdint>

namespace gradparity::isolation {

// A handler leaves the call as it is, changes it, or answers it in the kernel's place.
struct Call {
  long number = 0;
  std::array<std::uint64_t, 6> arguments{};
  bool is_answered = false;
  long answer = 0;  // as from the kernel, so -errno for a failure

  bool operator==(const Call&) const = default;
};

}  // namespace gradparity::isolation
