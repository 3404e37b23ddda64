// srun has a daemon start its tasks, so they inherit the job's environment but not its protection. Such a process
// starts again here, before its program has begun, under a supervisor of its own.

#include <alloca.h>
#include <climits>
#include <cstdio>
#include <cstdlib>
#include <cstring>

#include "harness/isolation/protection.h"

namespace gradparity::isolation {
namespace {

// The loader gives a constructor the arguments of main.
__attribute__((constructor)) void join_run(int count, char** arguments) {
  const char* mailbox = std::getenv(kMailboxVariable);
  const char* supervisor = std::getenv(kProgramVariable);
  const bool is_protected = own_protection() != Protection::none;
  errno = 0;
  if (is_protected || mailbox == nullptr || supervisor == nullptr) return;

  char program[PATH_MAX] = {};
  const char* head[] = {supervisor, kJoinFlag, mailbox, program};
  auto* all = static_cast<char**>(alloca(sizeof head + (count + 1) * sizeof(char*)));
  std::memcpy(static_cast<void*>(all), static_cast<const void*>(head), sizeof head);
  for (int i = 0; i <= count; ++i) all[sizeof head / sizeof(char*) + i] = arguments[i];
  unsetenv(kMarksVariable);
  unsetenv(kMailboxVariable);  // so that the supervisor does not come here in turn
  if (readlink("/proc/self/exe", program, sizeof program - 1) > 0) execv(supervisor, all);
  std::fprintf(stderr, "gradparity: cannot start %s: %s; it must be at the same path on every machine\n", supervisor,
               std::strerror(errno));
  _exit(3);
}

}  // namespace
}  // namespace gradparity::isolation
