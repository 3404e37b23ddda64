#include <fmt/format.h>
#include <random>

#include "harness/isolation/call_handler.h"
#include "harness/isolation/wire.h"

namespace gradparity::isolation {
namespace {

class AskingThread : public Caller {
 public:
  AskingThread(int connection, const Question& question)
      : Caller(static_cast<pid_t>(question.thread), question.free_memory, question.room), connection_(connection) {}

  std::string read(Address address, std::size_t size) const override {
    std::string bytes(size, '\0');
    if (!order({Order::read, address, size}, "") || !receive_all(connection_, bytes.data(), size)) fail(EFAULT);
    return bytes;
  }

  void write(Address address, std::string_view bytes) const override {
    if (!order({Order::write, address, bytes.size()}, bytes)) fail(EFAULT);
  }

  bool order(const Order& head, std::string_view bytes) const {
    const std::string whole = std::string(bytes_of(head)).append(bytes);
    return send_all(connection_, whole.data(), whole.size());
  }

 private:
  int connection_;
};

// Anyone on the machine can connect to an abstract socket.
bool is_own_user(int connection) {
  ucred peer{};
  socklen_t size = sizeof peer;
  return getsockopt(connection, SOL_SOCKET, SO_PEERCRED, &peer, &size) == 0 && peer.uid == geteuid();
}

}  // namespace

CallServer::CallServer(CallHandler& handler)
    : handler_(handler),
      name_(fmt::format("gradparity-{}-{:x}", getpid(), std::random_device{}())),
      listener_(checked(socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0))) {
  const sockaddr_un address = socket_address(name_.c_str());
  checked(bind(listener_, reinterpret_cast<const sockaddr*>(&address), sizeof address));
  checked(listen(listener_, SOMAXCONN));
}

void CallServer::serve() const {
  const Descriptor connection(accept4(listener_, nullptr, nullptr, SOCK_CLOEXEC));
  if (connection < 0 || !is_own_user(connection)) return;
  const timeval patience{5, 0};  // with a thread that was stopped in the middle of its question
  for (const int way : {SO_RCVTIMEO, SO_SNDTIMEO}) setsockopt(connection, SOL_SOCKET, way, &patience, sizeof patience);
  Question question;
  if (!receive_all(connection, &question, sizeof question)) return;
  AskingThread caller(connection, question);
  if (question.call.number == kFault) handler_.on_fault(caller, question.call.arguments[0]);
  caller.order({Order::decision}, bytes_of(handler_.handle(caller, question.call)));
}

}  // namespace gradparity::isolation
