// A large file that was opened for writing is read-only (see LargeFiles). These tell the supervisor of a write to one.
// They ask only after the kernel has refused, so ordinary calls cost nothing.

#include <cerrno>
#include <csignal>
#include <sys/mman.h>
#include <unistd.h>

#include "harness/isolation/preload/client.h"
#include "harness/isolation/wire.h"

namespace gradparity::isolation {
namespace {

struct sigaction earlier_handler;

// The write is then tried again, and ends the process as it would have.
void on_fault(int /*signal*/, siginfo_t* fault, void* /*context*/) {
  const Decision told(call_of(kFault, fault->si_addr));
  sigaction(SIGSEGV, &earlier_handler, nullptr);
}

void watch_for_faults() {
  struct sigaction handler{}, before{};
  handler.sa_sigaction = on_fault;
  handler.sa_flags = SA_SIGINFO;
  if (sigaction(SIGSEGV, &handler, &before) == 0 && before.sa_sigaction != on_fault) earlier_handler = before;
}

template <class... Arguments>
long tell_if_refused(long number, Arguments... arguments) {
  const long result = syscall(number, arguments...);
  if (result < 0 && (errno == EBADF || errno == EINVAL)) const Decision told(call_of(number, arguments...));
  return result;
}

}  // namespace

GRADPARITY_REPLACE(long, write, (long file, long bytes, long size)) {
  return tell_if_refused(SYS_write, file, bytes, size);
}

GRADPARITY_REPLACE_BOTH(long, pwrite, pwrite64, (long file, long bytes, long size, long offset)) {
  return tell_if_refused(SYS_pwrite64, file, bytes, size, offset);
}

GRADPARITY_REPLACE_BOTH(long, ftruncate, ftruncate64, (long file, long size)) {
  return tell_if_refused(SYS_ftruncate, file, size);
}

GRADPARITY_REPLACE_BOTH(int, posix_fallocate, posix_fallocate64, (int file, long offset, long size)) {
  const int error = GRADPARITY_ORIGINAL(posix_fallocate)(file, offset, size);
  if (error == EBADF) const Decision told(call_of(SYS_fallocate, file));
  return error;
}

GRADPARITY_REPLACE_BOTH(long, fcntl, fcntl64, (long file, int command, long argument)) {
  const bool locks = command == F_SETLK || command == F_SETLKW || command == F_OFD_SETLK || command == F_OFD_SETLKW;
  return locks ? tell_if_refused(SYS_fcntl, file, command, argument) : syscall(SYS_fcntl, file, command, argument);
}

GRADPARITY_REPLACE_BOTH(long, mmap, mmap64, (long address, long size, int access, int how, int file, long offset)) {
  const long result = syscall(SYS_mmap, address, size, access, how, file, offset);
  if (result != -1 || errno != EACCES) return result;
  const auto allowed = Decision(call_of(SYS_mmap, address, size, access, how, file, offset)).call().arguments[2];
  if (allowed == 0 || static_cast<int>(allowed) == access) return result;
  watch_for_faults();
  return syscall(SYS_mmap, address, size, allowed, how, file, offset);
}

}  // namespace gradparity::isolation
