// The system calls that name or change a file, and what their arguments are.
#pragma once

#include <cstdint>
#include <span>

namespace gradparity::isolation {

enum class Action {
  look,          // reads what is at a path, or enters it
  status,        // fills a struct stat, which follows the path
  read_link,     // the buffer and its size follow the path
  open,          // the flags follow the path
  open_emptied,  // creat
  create,        // a folder, a link or a FIFO
  change,        // mode, owner, times or attributes
  truncate,      // the length follows the path
  remove,        // with AT_REMOVEDIR, a folder
  remove_folder,
  rename,          // the second path follows the first, and is given alike
  link,            // likewise
  run,             // argv follows the path
  list,            // getdents64
  working_folder,  // getcwd
  bind,
  connect,
  map,      // shared and writable
  write,    // through a descriptor
  lock,     // fcntl; the struct flock is its third argument
  remount,  // changes what paths mean, which no view can follow
  absent,   // would get round the view. It fails as on an older kernel, which programs are ready for.
};

// Holds if `argument & mask` is `value`, in the lower 32 bits; or if it is not, when `equal` is false.
struct Condition {
  int argument = 0;
  std::uint32_t mask = 0, value = 0;
  bool equal = true;
};

inline constexpr int kNone = -1;

struct CallRule {
  long number = 0;
  Action action = Action::look;
  // Which arguments these are. The path is relative to the descriptor; without a path, the call is about the
  // descriptor.
  int descriptor = kNone, path = kNone, flags = kNone;
  bool follows = true;  // a link at the path's end, unless the flags say otherwise
  Condition only_if;    // otherwise the call goes straight to the kernel
};

std::span<const CallRule> call_rules();

// fchmodat2. What a later kernel adds may change files in ways unknown here, so it is absent too.
inline constexpr long kLastKnownCall = 452;

}  // namespace gradparity::isolation
