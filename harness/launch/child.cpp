#include "harness/launch/child.h"

#include <atomic>
#include <csignal>
#include <fcntl.h>
#include <poll.h>
#include <spawn.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <thread>

#include "harness/core/error.h"
#include "harness/isolation/posix.h"
#include "harness/isolation/supervisor.h"

namespace gradparity::launch {
namespace {

pid_t spawn(const Child& child, const posix_spawn_file_actions_t& streams, const posix_spawnattr_t& attributes) {
  Strings arguments = child.arguments, environment;
  for (const auto& [name, value] : child.environment) environment.push_back(name + "=" + value);
  for (char** entry = environ; *entry != nullptr; ++entry) {
    if (!child.environment.contains(split(*entry, '=')[0])) environment.emplace_back(*entry);
  }
  std::signal(SIGCHLD, SIG_DFL);  // were it ignored, as our parent may have left it, the exit code would be lost
  pid_t process = 0;
  const int error = posix_spawnp(&process, arguments.at(0).c_str(), &streams, &attributes,
                                 isolation::pointers_to(arguments).data(), isolation::pointers_to(environment).data());
  if (error == 0) return process;
  throw InputError("cannot start {}: {}; check the command", arguments[0], std::generic_category().message(error));
}

struct Streams : posix_spawn_file_actions_t {
  Streams() : posix_spawn_file_actions_t() { posix_spawn_file_actions_init(this); }
  Streams(const Streams&) = delete;
  Streams& operator=(const Streams&) = delete;
  ~Streams() { posix_spawn_file_actions_destroy(this); }
};

pid_t spawn_apart(const Child& child, int output) {
  Streams streams;
  for (const int stream : {STDOUT_FILENO, STDERR_FILENO}) posix_spawn_file_actions_adddup2(&streams, output, stream);
  posix_spawn_file_actions_addopen(&streams, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
  // The child inherits no signal that we block or ignore.
  posix_spawnattr_t attributes;
  sigset_t all;
  sigfillset(&all);
  posix_spawnattr_init(&attributes);
  posix_spawnattr_setsigdefault(&attributes, &all);
  posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSID | POSIX_SPAWN_SETSIGDEF | POSIX_SPAWN_SETSIGMASK);
  return spawn(child, streams, attributes);
}

std::atomic<pid_t> in_the_open = 0;

// The terminal's signals reach the child by themselves, as it is in our process group.
void pass_signals_on() {
  for (const int number : {SIGINT, SIGTERM, SIGQUIT, SIGHUP, SIGUSR1, SIGUSR2}) {
    struct sigaction action{};
    if (sigaction(number, nullptr, &action) == 0 && action.sa_handler == SIG_IGN) continue;
    action.sa_flags = SA_SIGINFO | SA_RESTART;
    action.sa_sigaction = [](int signal, siginfo_t* sent, void*) {
      if (const pid_t child = in_the_open; child != 0 && sent->si_code != SI_KERNEL) kill(child, signal);
    };
    sigaction(number, &action, nullptr);
  }
}

// Returns the first process's status.
int end_all_processes(pid_t first) {
  using namespace std::chrono_literals;
  prctl(PR_SET_CHILD_SUBREAPER, 1);
  isolation::signal_descendants(SIGTERM);
  const auto since = std::chrono::steady_clock::now();
  int kept = SIGKILL, status = 0;
  // A trainer may save a checkpoint when it is told to stop, and a process that is stuck in a driver may never end.
  for (pid_t ended = 0;
       (ended = waitpid(-1, &status, WNOHANG)) >= 0 && std::chrono::steady_clock::now() < since + 90s;) {
    if (ended == first) kept = status;
    if (std::chrono::steady_clock::now() > since + 60s) isolation::signal_descendants(SIGKILL);
    if (ended == 0) std::this_thread::sleep_for(50ms);
  }
  return kept;
}

}  // namespace

Exit run_in_the_open(const Child& child, bool prints_to_errors) {
  Streams streams;
  if (prints_to_errors) posix_spawn_file_actions_adddup2(&streams, STDERR_FILENO, STDOUT_FILENO);
  posix_spawnattr_t attributes;
  sigset_t ours;  // that `main` ignores
  sigemptyset(&ours);
  for (const int number : {SIGPIPE, SIGXFSZ}) sigaddset(&ours, number);
  posix_spawnattr_init(&attributes);
  posix_spawnattr_setsigdefault(&attributes, &ours);
  posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSIGDEF);
  pass_signals_on();
  const pid_t process = in_the_open = spawn(child, streams, attributes);

  int status = 0;
  bool stopped = false;
  while (!stopped && waitpid(process, &status, WNOHANG) == 0) {
    std::this_thread::sleep_for(std::chrono::milliseconds(100));
    stopped = child.must_stop();
  }
  if (stopped) status = end_all_processes(process);
  in_the_open = 0;
  return {WIFSIGNALED(status) ? 128 + WTERMSIG(status) : WEXITSTATUS(status), stopped};
}

Ending run_child(const Child& child) {
  using Clock = std::chrono::steady_clock;
  constexpr std::size_t kKeptBytes = 1 << 16;
  constexpr std::chrono::milliseconds kBetweenQuestions{20};
  std::array<int, 2> ends{};
  isolation::checked(pipe2(ends.data(), O_CLOEXEC));
  const isolation::Descriptor output(ends[0]);
  const pid_t process = spawn_apart(child, isolation::Descriptor(ends[1]));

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
