#include "harness/launch/child.h"

#include <csignal>
#include <fcntl.h>
#include <poll.h>
#include <spawn.h>
#include <sys/wait.h>

#include "harness/core/error.h"
#include "harness/isolation/posix.h"

namespace gradparity::launch {
namespace {

pid_t spawn(const Child& child, int output) {
  Strings arguments = child.arguments, environment;
  for (const auto& [name, value] : child.environment) environment.push_back(name + "=" + value);
  for (char** entry = environ; *entry != nullptr; ++entry) {
    if (!child.environment.contains(split(*entry, '=')[0])) environment.emplace_back(*entry);
  }
  posix_spawn_file_actions_t streams;
  posix_spawn_file_actions_init(&streams);
  for (const int stream : {STDOUT_FILENO, STDERR_FILENO}) posix_spawn_file_actions_adddup2(&streams, output, stream);
  posix_spawn_file_actions_addopen(&streams, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
  // The child inherits no signal that we block or ignore.
  posix_spawnattr_t attributes;
  sigset_t all;
  sigfillset(&all);
  posix_spawnattr_init(&attributes);
  posix_spawnattr_setsigdefault(&attributes, &all);
  posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSID | POSIX_SPAWN_SETSIGDEF | POSIX_SPAWN_SETSIGMASK);
  pid_t process = 0;
  const int error = posix_spawnp(&process, arguments.at(0).c_str(), &streams, &attributes,
                                 isolation::pointers_to(arguments).data(), isolation::pointers_to(environment).data());
  posix_spawn_file_actions_destroy(&streams);
  if (error == 0) return process;
  throw InputError("cannot start {}: {}; check the command", arguments[0], std::generic_category().message(error));
}

}  // namespace

Ending run_child(const Child& child) {
  using Clock = std::chrono::steady_clock;
  constexpr std::size_t kKeptBytes = 1 << 16;
  constexpr std::chrono::milliseconds kBetweenQuestions{20};
  std::signal(SIGCHLD, SIG_DFL);  // were it ignored, as our parent may have left it, the exit code would be lost
  std::array<int, 2> ends{};
  isolation::checked(pipe2(ends.data(), O_CLOEXEC));
  const isolation::Descriptor output(ends[0]);
  const pid_t process = spawn(child, isolation::Descriptor(ends[1]));

  Ending ending;
  pollfd pipe{output, POLLIN, 0};
  std::string buffer(kKeptBytes, 0);
  int status = 0;
  bool ended = false, stopped = false;
  // The last round takes what is in the pipe, without waiting for a process that cannot be killed and holds it open.
  for (Clock::time_point next = Clock::now() + kBetweenQuestions; !ended;) {
    ended = waitpid(process, &status, WNOHANG) != 0;
    if (poll(&pipe, 1, ended ? 0 : pipe.fd < 0 ? 1 : kBetweenQuestions.count()) > 0) {
      const ssize_t count = read(output, buffer.data(), buffer.size());
      if (count <= 0) pipe.fd = -1;
      ending.output.append(buffer, 0, std::max<ssize_t>(count, 0));
      ending.output.erase(0, ending.output.size() - std::min(ending.output.size(), kKeptBytes));
    }
    if (ended || stopped || !child.must_stop || Clock::now() < next) continue;
    next = Clock::now() + kBetweenQuestions;
    stopped = child.must_stop();
    if (stopped && kill(process, SIGTERM) == 0) ending.output += "\ngradparity: stopping the command\n";
  }
  if (WIFSIGNALED(status)) ending.problem = fmt::format("killed by signal {}", WTERMSIG(status));
  if (WIFEXITED(status) && WEXITSTATUS(status) != 0) ending.problem = fmt::format("exit {}", WEXITSTATUS(status));
  if (stopped) ending.problem = "stopped";
  return ending;
}

}  // namespace gradparity::launch
