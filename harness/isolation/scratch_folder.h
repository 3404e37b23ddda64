// A temporary folder that several processes use, on several machines too.
#pragma once

#include "harness/isolation/posix.h"

namespace gradparity::isolation {

// The first to come clears what killed processes have left, and the last to go removes the folder. They know of each
// other by locks, which end with a process however it ends. A process may hold each folder only once.
class ScratchFolder {
 public:
  // Throws std::system_error.
  explicit ScratchFolder(std::string path);
  ScratchFolder(const ScratchFolder&) = delete;
  ScratchFolder& operator=(const ScratchFolder&) = delete;
  ~ScratchFolder();

  const std::string& path() const { return path_; }

  // Claims the folder for this process alone, or for all that claim it shared. False if another claim stands in the
  // way.
  bool claim(bool shared) const;

  // Runs `action` while no other process is in such a call.
  void in_turn(const auto& action) const {
    lock(Byte::turn, Lock::exclusive, true);
    action();
    lock(Byte::turn, Lock::none, false);
  }

 private:
  enum class Byte { users, claim, turn };  // of the lock file
  enum class Lock { none, shared, exclusive };

  bool lock(Byte byte, Lock kind, bool wait) const;
  bool is_still_there() const;
  void clear() const;

  std::string path_, lock_path_;
  Descriptor lock_file_;
};

}  // namespace gradparity::isolation
