// How a process of the job is protected, and how it can tell. The preloaded libraries use this too.
#pragma once

#include <cerrno>
#include <cstdint>
#include <fcntl.h>
#include <sys/syscall.h>
#include <unistd.h>

namespace gradparity::isolation {

// The values are error codes, which `close` never gives: the job's seccomp filter answers with them.
enum class Protection {
  none = 0,
  private_view = EDOM,  // every system call on a file is traced
  diverted = ERANGE,    // the C library's calls are diverted to the view, and the kernel refuses other writes
};

// Tells the filter that a call is ours: as the descriptor to close, or as the sixth argument of another call.
inline constexpr std::uint32_t kPassword = 0xe7726164;

// With none of these flags, opening a file changes nothing.
inline constexpr std::uint32_t kWritingFlags = O_ACCMODE | O_CREAT | O_TRUNC;

inline constexpr const char* kMarksVariable = "GRADPARITY_MARKS";  // names Stores::marks

// Names the run's mailbox, for processes that a daemon starts on the job's behalf.
inline constexpr const char* kMailboxVariable = "GRADPARITY_MAILBOX";
inline constexpr const char* kProgramVariable = "GRADPARITY_PROGRAM";

// `gradparity --supervise MAILBOX PROGRAM ARGV...` starts a run; with --join it adds a process to one.
inline constexpr const char* kSuperviseFlag = "--supervise";
inline constexpr const char* kJoinFlag = "--join";

// A filter is inherited and cannot be removed, so this holds whatever became of the environment.
inline Protection own_protection() {
  syscall(SYS_close, kPassword);
  return errno == EDOM || errno == ERANGE ? static_cast<Protection>(errno) : Protection::none;
}

}  // namespace gradparity::isolation
