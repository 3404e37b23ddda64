#include "harness/cli/process.h"

#include <array>
#include <chrono>
#include <csignal>
#include <cstdlib>
#include <fcntl.h>
#include <poll.h>
#include <spawn.h>
#include <sys/wait.h>
#include <thread>
#include <unistd.h>

#include "harness/core/error.h"

namespace gradparity::cli {
namespace {

int from_environment(std::initializer_list<const char*> names, int fallback) {
  for (const char* name : names) {
    if (const char* value = std::getenv(name)) return static_cast<int>(std::strtol(value, nullptr, 10));
  }
  return fallback;
}

// Starts the child in a process group of its own, so that a launcher's workers can be ended with it.
int spawn(const Child& child, int output, pid_t& id) {
  Strings arguments = child.arguments, environment;
  for (const auto& [name, value] : child.environment) environment.push_back(name + "=" + value);
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::string text = *entry;
    if (!child.environment.contains(text.substr(0, text.find('=')))) environment.push_back(text);
  }
  posix_spawn_file_actions_t files;
  posix_spawn_file_actions_init(&files);
  posix_spawn_file_actions_adddup2(&files, output, STDOUT_FILENO);
  posix_spawn_file_actions_adddup2(&files, output, STDERR_FILENO);
  posix_spawn_file_actions_addopen(&files, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
  sigset_t ignored;  // by us, which the child must not inherit
  sigemptyset(&ignored);
  sigaddset(&ignored, SIGPIPE);
  sigaddset(&ignored, SIGXFSZ);
  posix_spawnattr_t attributes;
  posix_spawnattr_init(&attributes);
  posix_spawnattr_setsigdefault(&attributes, &ignored);
  posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSIGDEF | POSIX_SPAWN_SETPGROUP);
  const int error = posix_spawnp(&id, arguments.at(0).c_str(), &files, &attributes, pointers_to(arguments).data(),
                                 pointers_to(environment).data());
  posix_spawnattr_destroy(&attributes);
  posix_spawn_file_actions_destroy(&files);
  return error;
}

// Waits a moment for output and keeps its end. Returns whether there was any.
bool drain(int pipe, std::string& output, int milliseconds) {
  constexpr std::size_t kKept = 1 << 16;
  pollfd watched{.fd = pipe, .events = POLLIN};
  if (poll(&watched, 1, milliseconds) <= 0) return false;
  std::array<char, kKept> buffer{};
  const ssize_t count = read(pipe, buffer.data(), buffer.size());
  if (count <= 0) {
    std::this_thread::sleep_for(std::chrono::milliseconds(std::min(milliseconds, 1)));  // closed, so poll never waits
    return false;
  }
  output.append(buffer.data(), count);
  output.erase(0, output.size() - std::min(output.size(), kKept));
  return true;
}

// Leaves the child unreaped, so that its id still names its group and no stranger's.
bool has_ended(pid_t id) {
  siginfo_t info{};
  return waitid(P_PID, id, &info, WEXITED | WNOHANG | WNOWAIT) != 0 || info.si_pid == id;
}

}  // namespace

int process_index() { return from_environment({"OMPI_COMM_WORLD_RANK", "PMIX_RANK", "PMI_RANK"}, 0); }
int process_count() { return from_environment({"OMPI_COMM_WORLD_SIZE", "PMI_SIZE"}, 1); }

std::vector<char*> pointers_to(Strings& texts) {
  std::vector<char*> pointers;
  for (std::string& text : texts) pointers.push_back(text.data());
  pointers.push_back(nullptr);
  return pointers;
}

Ending run_child(const Child& child) {
  using Clock = std::chrono::steady_clock;
  constexpr std::chrono::seconds kGrace{3};
  std::signal(SIGCHLD, SIG_DFL);  // if our parent ignored it, the exit code would be thrown away
  std::array<int, 2> pipe{-1, -1};
  pid_t id = 0;
  const int error = pipe2(pipe.data(), O_CLOEXEC) == 0 ? spawn(child, pipe[1], id) : errno;
  close(pipe[1]);
  if (error != 0) {
    close(pipe[0]);
    throw InputError("cannot start {}: {}; check the command", child.arguments[0],
                     std::generic_category().message(error));
  }
  Ending ending;
  std::optional<Clock::time_point> asked;
  while (!has_ended(id) && !(asked && Clock::now() - *asked > kGrace)) {
    drain(pipe[0], ending.output, 20);
    if (!asked && child.give_up && child.give_up()) {
      kill(-id, SIGTERM);
      asked = Clock::now();
    }
  }
  kill(-id, SIGKILL);
  int status = 0;
  while (waitpid(id, &status, 0) < 0 && errno == EINTR) continue;
  for (int reads = 0; reads < 16 && drain(pipe[0], ending.output, 0);) ++reads;
  close(pipe[0]);
  if (asked) {
    ending.problem = "stopped";
  } else if (WIFSIGNALED(status)) {
    ending.problem = fmt::format("killed by signal {}", WTERMSIG(status));
  } else if (WEXITSTATUS(status) != 0) {
    ending.problem = fmt::format("exit {}", WEXITSTATUS(status));
  }
  return ending;
}

}  // namespace gradparity::cli
