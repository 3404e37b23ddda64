// Lets a process see for itself that a path is as on the real file system. Python makes tens of thousands of lookups
// while it imports, and a visit to the supervisor costs as much as some twenty of them.
#pragma once

#include "harness/isolation/call.h"

namespace gradparity::isolation {

// Whether the call only reads, and the kernel's answer is the view's too. In doubt it is false.
bool needs_no_view(const Call& call);

// Makes a call that the seccomp filter would otherwise trace or refuse. Returns as the C library's `syscall` does.
long call_with_password(const Call& call);

}  // namespace gradparity::isolation
