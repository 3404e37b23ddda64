// A system call of the job, and how the preloaded library asks the CallServer about it: one connection for each call.
#pragma once

#include <array>
#include <cerrno>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <sys/socket.h>
#include <sys/un.h>

namespace gradparity::isolation {

// A handler leaves the call as it is, changes it, or answers it in the kernel's place.
struct Call {
  long number = 0;
  std::array<std::uint64_t, 6> arguments{};
  bool is_answered = false;
  long answer = 0;  // as from the kernel, so -errno for a failure

  bool operator==(const Call&) const = default;
};

inline constexpr const char* kSocketVariable = "GRADPARITY_SOCKET";

// In place of a call's number: the thread has faulted at the address in the first argument.
inline constexpr long kFault = -1;

// The library sends this first.
struct Question {
  Call call;
  std::uint64_t thread = 0;
  std::uint64_t free_memory = 0, room = 0;  // as Caller takes them
};

// The server sends these. The library answers `read` with the bytes, and the bytes follow `write`. A Call follows
// `decision`, which is the last.
struct Order {
  enum Kind : std::uint64_t { read, write, decision } kind = decision;
  std::uint64_t address = 0, size = 0;
};

// In the abstract namespace, which needs no file.
inline sockaddr_un socket_address(const char* name) {
  sockaddr_un address{AF_UNIX, {}};
  std::strncpy(address.sun_path + 1, name, sizeof address.sun_path - 2);
  return address;
}

inline bool send_all(int socket, const void* bytes, std::size_t size) {
  return size == 0 || send(socket, bytes, size, MSG_NOSIGNAL) == static_cast<ssize_t>(size);
}

inline bool receive_all(int socket, void* bytes, std::size_t size) {
  return size == 0 || recv(socket, bytes, size, MSG_WAITALL) == static_cast<ssize_t>(size);
}

}  // namespace gradparity::isolation
