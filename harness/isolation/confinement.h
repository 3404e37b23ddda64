// What the kernel enforces on a job: a seccomp filter, and Landlock's rules. All its descendants inherit both.
#pragma once

#include "harness/core/text.h"
#include "harness/isolation/protection.h"

namespace gradparity::isolation {

// Whether Landlock can forbid every change to a file's content, truncating too. That takes Linux 6.2.
bool can_forbid_writes();

// Confines this process, which can then write only to devices and in `writable`. Under a private view Landlock is a
// second line of defence, and is used if the kernel has it. Throws std::system_error.
void confine(Protection protection, const Strings& writable);

}  // namespace gradparity::isolation
