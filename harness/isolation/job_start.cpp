#include "harness/isolation/job_start.h"

#include <csignal>
#include <functional>
#include <sys/prctl.h>
#include <sys/resource.h>

#include "harness/core/error.h"
#include "harness/isolation/wire.h"

namespace gradparity::isolation {
namespace {

constexpr const char* kCommonLibrary = "gradparity-view.so";
constexpr const char* kDivertLibrary = "gradparity-divert.so";

// The libraries lie beside the program.
std::string library(const char* name) {
  std::string path = join(parent_of(own_program()), name);
  if (type_of(path) == 0)
    throw Unavailable("{} is missing; install gradparity with pip, or build it anew", printable(path));
  return path;
}

void append_to_list(const char* variable, const std::string& item) {
  const char* list = std::getenv(variable);
  setenv(variable, (list != nullptr && *list != '\0' ? std::string(list) + ":" + item : item).c_str(), 1);
}

// LD_PRELOAD cannot hold a space, but LD_LIBRARY_PATH can. The mailbox has a link to the library, and no other library.
void preload(const std::string& path, const Mailbox& mailbox) {
  if (path.find_first_of(" :") == std::string::npos) return append_to_list("LD_PRELOAD", path);
  const std::string name(name_of(path));
  if (symlink(path.c_str(), join(mailbox.folder(), name).c_str()) != 0 && errno != EEXIST) fail(errno);
  append_to_list("LD_LIBRARY_PATH", mailbox.folder());
  append_to_list("LD_PRELOAD", name);
}

pid_t start_process(const JobStart& start, const Mailbox& mailbox, const std::function<void()>& prepare) {
  if (const pid_t child = checked(fork()); child != 0) return child;
  try {
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    if (!start.joins) setsid();  // mpirun gives up cleaning if it gets a signal twice
    sigset_t none;
    sigemptyset(&none);
    sigprocmask(SIG_SETMASK, &none, nullptr);
    prepare();
    Strings arguments = start.arguments;
    execvp(start.program.c_str(), pointers_to(arguments).data());
    mailbox.send(Message::cannot_start, std::generic_category().message(errno));
  } catch (const std::exception& error) {
    const std::string why = fmt::format("this kernel or container cannot protect files ({})", error.what());
    mailbox.send(Message::refused, why + "; it needs Linux 4.8 or later, with seccomp");
  }
  _exit(127);
}

}  // namespace

pid_t start_protected(const JobStart& start, const View& view, const Mailbox& mailbox, const CallServer& server) {
  if (read_link("/proc/self") != std::to_string(getpid()))
    throw Unavailable("/proc does not show this process, so no file can be protected; mount /proc in this container");
  const std::string common_library = library(kCommonLibrary), divert_library = library(kDivertLibrary);
  std::array<int, 2> ends{};
  checked(pipe2(ends.data(), O_CLOEXEC));
  const Descriptor from_parent(ends[0]), to_child(ends[1]);

  const pid_t child = start_process(start, mailbox, [&] {
    Protection protection{};
    close(to_child);
    if (read(from_parent, &protection, sizeof protection) != sizeof protection) _exit(127);
    setenv(kMailboxVariable, mailbox.folder().c_str(), 1);
    setenv(kProgramVariable, own_program().c_str(), 1);
    setenv(kMarksVariable, view.stores().marks().c_str(), 1);
    if (!start.joins) preload(common_library, mailbox);
    unsetenv(kSocketVariable);
    if (protection == Protection::diverted) {
      setenv(kSocketVariable, server.name().c_str(), 1);
      preload(divert_library, mailbox);
    }
    rlimit core{};  // the kernel would write a core file into the real folder
    getrlimit(RLIMIT_CORE, &core);
    core.rlim_cur = 0;
    setrlimit(RLIMIT_CORE, &core);
    confine(protection, view.own_folders());
  });

  const Protection protection = Tracer::attach(child) ? Protection::private_view : Protection::diverted;
  if (protection == Protection::diverted) {
    if (!can_forbid_writes()) {
      throw Unavailable(
          "no file can be protected here, as ptrace is forbidden and the kernel has no Landlock of Linux 6.2 or later; "
          "run gradparity outside any debugger, with kernel.yama.ptrace_scope at 0 or 1, or in Docker with --cap-add "
          "SYS_PTRACE");
    }
    mailbox.send(Message::diverted);
  }
  checked(write(to_child, &protection, sizeof protection));
  return child;
}

pid_t start_in_own_view(const JobStart& start, const Mailbox& mailbox) {
  if (own_protection() == Protection::diverted) mailbox.send(Message::diverted);
  return start_process(start, mailbox, [] {});
}

}  // namespace gradparity::isolation
