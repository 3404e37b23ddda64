// Starts the first process of a job, under the best protection that this machine allows.
#pragma once

#include "harness/core/text.h"
#include "harness/isolation/call_handler.h"
#include "harness/isolation/protection.h"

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

// Whether Landlock can forbid every change to a file's content, truncating too. That takes Linux 6.2.
bool can_forbid_writes();

// Confines this process, which can then write only to devices and in `writable`. Under a private view Landlock is a
// second line of defence, and is used if the kernel has it. Throws std::system_error.
void confine(Protection protection, const Strings& writable);

}  // namespace gradparity::isolation
