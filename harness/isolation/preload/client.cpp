#include "harness/isolation/preload/client.h"

#include <csignal>
#include <cstdlib>

#include "harness/isolation/protection.h"

namespace gradparity::isolation {
namespace {

// Null in a process that is traced, or that has no protection, as the supervisor of a task of srun.
// The first call is made while the program loads, before it can change its environment or start a thread.
const sockaddr_un* server_address() {
  static sockaddr_un address;
  static bool looked = false;
  if (!looked) {
    const char* name = std::getenv(kSocketVariable);
    if (name != nullptr && own_protection() == Protection::diverted) address = socket_address(name);
    looked = true;
  }
  return address.sun_family == AF_UNIX ? &address : nullptr;
}

// The kernel checks each address as it copies, so a bad pointer ends the talk and not the process.
bool talk(int connection, const Question& question, Call& decided) {
  if (!send_all(connection, &question, sizeof question)) return false;
  for (Order order; receive_all(connection, &order, sizeof order);) {
    if (order.kind == Order::decision) return receive_all(connection, &decided, sizeof decided);
    auto* memory = reinterpret_cast<void*>(order.address);
    if (!(order.kind == Order::read ? send_all(connection, memory, order.size)
                                    : receive_all(connection, memory, order.size)))
      break;
  }
  return false;
}

}  // namespace

Decision::Decision(const Call& call) : call_(call) {
  const int earlier_error = errno;
  is_decided_ = needs_no_view(call);
  if (const sockaddr_un* address = is_decided_ ? nullptr : server_address()) {
    is_decided_ = true;
    // A signal's handler may make a call of its own, while the server waits for the rest of this one.
    sigset_t all, before;
    sigfillset(&all);
    sigprocmask(SIG_BLOCK, &all, &before);
    const Question question{call, static_cast<std::uint64_t>(syscall(SYS_gettid)),
                            reinterpret_cast<std::uint64_t>(memory_ + sizeof memory_), sizeof memory_};
    const int connection = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    const bool connected = connection >= 0 && syscall(SYS_connect, connection, address, sizeof *address) == 0;
    if (!connected && errno == ECONNREFUSED) raise(SIGKILL);  // the supervisor was killed, and the job goes with it
    if (!connected || !talk(connection, question, call_))
      call_ = {.is_answered = true, .answer = connected ? -EFAULT : -errno};
    if (connection >= 0) syscall(SYS_close, connection);
    sigprocmask(SIG_SETMASK, &before, nullptr);
  }
  errno = earlier_error;
}

bool Decision::has_failed() const {
  if (!call_.is_answered || call_.answer >= 0) return false;
  errno = static_cast<int>(-call_.answer);
  return true;
}

long Decision::carry_out() const {
  if (call_.is_answered) return has_failed() ? -1 : call_.answer;
  if (is_decided_) return call_with_password(call_);
  const auto& given = call_.arguments;
  return syscall(call_.number, given[0], given[1], given[2], given[3], given[4], 0L);
}

}  // namespace gradparity::isolation
