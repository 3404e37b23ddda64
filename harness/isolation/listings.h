// Answers getdents64 for folders that the job sees differently from the kernel.
#pragma once

#include <map>

#include "harness/isolation/call.h"
#include "harness/isolation/caller.h"
#include "harness/isolation/view.h"

namespace gradparity::isolation {

class Listings {
 public:
  explicit Listings(const View& view) : view_(view) {}

  void answer(const Caller& caller, const Node& folder, Call& call);
  void forget(pid_t process) { unread_.erase(process); }

 private:
  struct Unread {
    std::string folder;
    std::vector<FolderEntry> entries;  // the next one last
  };

  const View& view_;
  std::map<pid_t, std::map<int, Unread>> unread_;  // by process and descriptor
};

}  // namespace gradparity::isolation
