// Starts the first process of a job, under the best protection that this machine allows.
#pragma once

#include "harness/isolation/call_server.h"

namespace gradparity::isolation {

struct JobStart {
  std::string program;  // looked up on the PATH
  Strings arguments;    // its own name first
  bool joins = false;   // a daemon started it, which signals its process group and reads its streams
};

// Returns the process. It is traced by this one, or else will ask `server`. Throws Unavailable if nothing can protect
// it. What goes wrong in the process before the program runs is told through the mailbox.
pid_t start_protected(const JobStart& start, const View& view, const Mailbox& mailbox, const CallServer& server);

// For a process that is protected already, as when `bisect` runs `record`. Its job shares that view.
pid_t start_in_own_view(const JobStart& start, const Mailbox& mailbox);

}  // namespace gradparity::isolation
