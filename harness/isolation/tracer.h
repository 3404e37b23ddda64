// Catches a job's system calls with ptrace. The seccomp filter stops a thread only at those in the call table.
#pragma once

#include <map>

#include "harness/isolation/call_handler.h"

namespace gradparity::isolation {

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

}  // namespace gradparity::isolation
