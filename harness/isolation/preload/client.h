// Two libraries replace the C library's functions on files in a job's processes. gradparity-view.so is always
// preloaded, and has the lookups. gradparity-divert.so has the rest, and is preloaded where ptrace is forbidden: the
// functions then ask the supervisor through a socket, and the kernel refuses the writes that get past them.
//
// They are loaded into any program, so they need nothing but the C library: no exceptions, and no containers.
#pragma once

#include <cstdint>
#include <dlfcn.h>
#include <fcntl.h>
#include <sys/syscall.h>
#include <type_traits>

#include "harness/isolation/wire.h"

// Defines a function of the C library anew. It has another name in C++, so no header's declaration stands in the way.
#define GRADPARITY_REPLACE(Result, name, parameters)                                   \
  __attribute__((visibility("default"))) Result replaced_##name parameters asm(#name); \
  Result replaced_##name parameters

// The same for a function with a twin for large files, which on a 64-bit machine differs in name alone.
#define GRADPARITY_REPLACE_BOTH(Result, name, twin, parameters)                                      \
  __attribute__((visibility("default"), alias(#name))) Result replaced_##twin parameters asm(#twin); \
  GRADPARITY_REPLACE(Result, name, parameters)

// Defines a function that is one system call.
#define GRADPARITY_FORWARD(name, parameters, ...) \
  GRADPARITY_REPLACE(long, name, parameters) { return in_view(__VA_ARGS__); }
#define GRADPARITY_FORWARD_BOTH(name, twin, parameters, ...) \
  GRADPARITY_REPLACE_BOTH(long, name, twin, parameters) { return in_view(__VA_ARGS__); }

// The function that was replaced.
#define GRADPARITY_ORIGINAL(name) reinterpret_cast<decltype(&replaced_##name)>(dlsym(RTLD_NEXT, #name))

namespace gradparity::isolation {

// An argument that is only handed on, whatever its real type: each comes in a register of its own.
using Word = long;

inline constexpr int kHere = AT_FDCWD, kNoFollow = AT_SYMLINK_NOFOLLOW;

template <class... Arguments>
Call call_of(long number, Arguments... arguments) {
  const auto as_word = []<class Value>(Value value) {
    if constexpr (std::is_integral_v<Value>) {
      return static_cast<std::uint64_t>(value);
    } else {
      return reinterpret_cast<std::uint64_t>(value);
    }
  };
  return {number, {as_word(arguments)...}};
}

// The supervisor's decision on a call, unless that is left to its tracer. New paths lie in this object.
class Decision {
 public:
  explicit Decision(const Call& call);

  const Call& call() const { return call_; }

  // Sets errno if the supervisor has answered with a failure.
  bool has_failed() const;

  template <class Pointer = const char*>
  Pointer argument(std::size_t which) const {
    return reinterpret_cast<Pointer>(call_.arguments[which]);
  }

  // Returns as the C library's `syscall` does.
  long carry_out() const;

 private:
  Call call_;
  bool is_decided_ = false;
  alignas(16) char memory_[8192];
};

// A system call on the job's view.
template <class... Arguments>
long in_view(long number, Arguments... arguments) {
  return Decision(call_of(number, arguments...)).carry_out();
}

inline int open_in_view(const char* path, int flags, unsigned mode = 0) {
  return static_cast<int>(in_view(SYS_openat, AT_FDCWD, path, flags, mode));
}

// Whether the call only reads, and the kernel's answer is the view's too. In doubt it is false.
bool needs_no_view(const Call& call);

// Makes a call that the seccomp filter would otherwise trace or refuse. Returns as the C library's `syscall` does.
long call_with_password(const Call& call);

}  // namespace gradparity::isolation
