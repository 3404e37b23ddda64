// Catches a job's system calls, and turns them into calls on its view.
#pragma once

#include <functional>
#include <map>
#include <optional>
#include <set>

#include "harness/core/text.h"
#include "harness/isolation/call_table.h"
#include "harness/isolation/caller.h"
#include "harness/isolation/mailbox.h"
#include "harness/isolation/view.h"
#include "harness/isolation/view_editor.h"
#include "harness/isolation/wire.h"

namespace gradparity::isolation {

// Answers getdents64 for folders that the job sees differently from the kernel.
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

// Spares the copy of a large file that a job opens for writing but only reads, as numpy.memmap does by default. The job
// gets the real file, opened read-only. If it does write to it, the launcher is told, and starts the job again with
// that file copied.
class LargeFiles {
 public:
  explicit LargeFiles(const Mailbox& mailbox) : mailbox_(mailbox), known_(mailbox.read_list(Message::copy_at_once)) {}

  // Whether a real file is small enough to copy on the mere chance that it will change. A true answer counts against
  // the allowance for such copies.
  bool may_copy(const Node& file);

  // Whether to give the job the real file, read-only, where it asks to read and write.
  bool lend(const Node& file);

  bool any_lent() const { return !lent_.empty(); }
  bool is_lent(const std::string& real) const { return lent_.contains(real); }

  // The job writes to this file, or tries to.
  void on_write(const std::string& real) const;

 private:
  const Mailbox& mailbox_;
  Strings known_;  // to be changed, from earlier starts
  std::set<std::string> lent_;
  off_t allowance_ = 32 << 20;
};

// The one place that decides what a call does, whether the Tracer or the CallServer has caught it.
class CallHandler {
 public:
  CallHandler(const View& view, const Mailbox& mailbox)
      : view_(view), editor_(view), mailbox_(mailbox), large_files_(mailbox), listings_(view) {}

  // What to do in place of `call`.
  Call handle(Caller& caller, Call call);

  // The thread has touched memory that it may not.
  void on_fault(const Caller& caller, Address address) const;

  void forget(pid_t process) { listings_.forget(process); }

 private:
  class Handling;

  const View& view_;
  ViewEditor editor_;
  const Mailbox& mailbox_;
  LargeFiles large_files_;
  Listings listings_;
};

// Catches a job's system calls with ptrace. The seccomp filter stops a thread only at those in the call table.
class Tracer {
 public:
  explicit Tracer(CallHandler& handler) : handler_(handler) {}

  // Traces a child and all that it will start; they are killed if this process dies. False where that is forbidden.
  static bool attach(pid_t child);

  // Takes what waitpid said of a stopped thread, and lets it go on.
  void on_stop(pid_t thread, int status);

  void forget(pid_t thread) { changed_.erase(thread); }

 private:
  void enter_call(pid_t thread);
  void leave_call(pid_t thread);

  CallHandler& handler_;
  std::map<pid_t, Call> changed_;  // as the thread made it; compiled code expects its registers back
};

// Takes a job's system calls from the preloaded library, where ptrace is forbidden.
class CallServer {
 public:
  explicit CallServer(CallHandler& handler);

  const std::string& name() const { return name_; }
  int descriptor() const { return listener_; }

  // Answers one call. The descriptor must be readable.
  void serve() const;

 private:
  CallHandler& handler_;
  std::string name_;
  Descriptor listener_;
};

// If the program hands its work to a daemon or another machine, which no view covers: the reason and a remedy.
std::optional<std::string> why_out_of_reach(std::string_view name, const std::function<Strings()>& arguments);

// The interpreter of a script, and its argument if it has one. Empty for another kind of file.
Strings interpreter_of(const std::string& file);

}  // namespace gradparity::isolation
