// The errors that end a command, and the exit codes.
#pragma once

#include <fmt/format.h>
#include <stdexcept>
#include <utility>

namespace gradparity::inline core {

enum ExitCode : int { kParity = 0, kDivergence = 1, kBadInput = 2, kNoVerdict = 3 };

// Bad usage or input: exit 2. The message names the file, the field and the remedy.
class InputError : public std::runtime_error {
 public:
  template <class... Args>
  explicit InputError(fmt::format_string<Args...> format, Args&&... args)
      : std::runtime_error(fmt::format(format, std::forward<Args>(args)...)) {}
};

// The input is fine, but no verdict can be reached here, as when a back end is missing: exit 3.
class Unavailable : public std::runtime_error {
 public:
  template <class... Args>
  explicit Unavailable(fmt::format_string<Args...> format, Args&&... args)
      : std::runtime_error(fmt::format(format, std::forward<Args>(args)...)) {}
};

// For what the engine does not have, and a user's own job does.
constexpr const char* kUseCheck = "put `gradparity check --` before your own training command";

}  // namespace gradparity::inline core
