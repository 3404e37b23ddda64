#include "harness/isolation/supervisor.h"

#include <csignal>
#include <filesystem>
#include <fmt/format.h>
#include <fstream>
#include <map>
#include <poll.h>
#include <sstream>
#include <sys/prctl.h>
#include <sys/signalfd.h>
#include <sys/wait.h>
#include <unistd.h>
#include <vector>

#include "harness/core/error.h"
#include "harness/isolation/call_handler.h"
#include "harness/isolation/job_start.h"
#include "harness/isolation/protection.h"

namespace gradparity::isolation {

void signal_descendants(int signal) {
  std::multimap<int, int> children;
  std::error_code error;
  for (std::filesystem::directory_iterator item("/proc", error); item != end(item); item.increment(error)) {
    std::string line;
    int id = 0, parent = 0;
    char state = 0;
    // The name of a process, in brackets, may hold any character.
    if (std::istringstream(item->path().filename()) >> id &&
        std::getline(std::ifstream(item->path() / "stat"), line, '\0') &&
        std::istringstream(line.substr(line.rfind(')') + 1)) >> state >> parent)
      children.emplace(parent, id);
  }
  std::vector<int> found{getpid()};
  for (std::size_t i = 0; i < found.size(); ++i) {
    for (auto [child, end] = children.equal_range(found[i]); child != end; ++child) {
      kill(child->second, signal);
      found.push_back(child->second);
    }
  }
}

namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

// Signals arrive through a descriptor, so that none interrupts a change to the view.
Descriptor take_over_signals() {
  sigset_t taken;
  sigemptyset(&taken);
  for (const int number : {SIGCHLD, SIGTERM, SIGINT, SIGQUIT, SIGHUP, SIGUSR1, SIGUSR2, SIGPIPE, SIGXFSZ})
    sigaddset(&taken, number);
  sigprocmask(SIG_BLOCK, &taken, nullptr);
  std::signal(SIGCHLD, SIG_DFL);
  return Descriptor(checked(signalfd(-1, &taken, SFD_CLOEXEC | SFD_NONBLOCK)));
}

// A job's view, and the two ways in which its calls reach it.
struct ServedView {
  explicit ServedView(const Mailbox& mailbox)
      : stores(mailbox.read(Message::view).value()),
        view(stores, mailbox.read_list(Message::own_folders)),
        handler(view, mailbox) {}

  Stores stores;
  View view;
  CallHandler handler;
  Tracer tracer{handler};
  CallServer server{handler};
};

class Supervisor {
 public:
  Supervisor(const Mailbox& mailbox, JobStart start)
      : mailbox_(mailbox), start_(std::move(start)), scratch_(mailbox.read(Message::scratch).value()) {
    prctl(PR_SET_CHILD_SUBREAPER, 1);
    prctl(PR_SET_NAME, "job-supervisor");  // so that `pkill -9 gradparity` leaves someone to clean up
    if (own_protection() == Protection::none) served_.emplace(mailbox);
  }

  // The first process's status, as waitpid gave it.
  int run() {
    first_ = served_ ? start_protected(start_, served_->view, mailbox_, served_->server)
                     : start_in_own_view(start_, mailbox_);
    while (collect_children() && !has_given_up()) wait_for_events();
    if (!start_.joins && mailbox_.read(Message::launcher)) {
      if (served_ && (succeeded_ || mailbox_.read(Message::finished))) keep_new_cache_files(served_->view);
      mailbox_.send(Message::over);
    }
    return status_.value_or(SIGKILL);
  }

 private:
  // False once there is no child left.
  bool collect_children() {
    is_busy_ = true;
    for (int turn = 0; turn < 100; ++turn) {
      int status = 0;
      const pid_t child = waitpid(-1, &status, __WALL | WNOHANG);
      if (child <= 0) {
        is_busy_ = false;
        return child == 0;
      }
      if (WIFSTOPPED(status)) {
        served_->tracer.on_stop(child, status);
      } else {
        on_exit(child, status);
      }
    }
    return true;
  }

  void on_exit(pid_t child, int status) {
    if (served_) {
      served_->tracer.forget(child);
      served_->handler.forget(child);
    }
    if (child != first_ || status_) return;
    status_ = status;
    succeeded_ = status == 0 && !stopped_at_;
    stop();
  }

  void wait_for_events() {
    std::array<pollfd, 2> sources{{{signals_, POLLIN}, {served_ ? served_->server.descriptor() : -1, POLLIN}}};
    poll(sources.data(), sources.size(), is_busy_ ? 0 : 50);
    if (sources[1].revents != 0) served_->server.serve();
    signalfd_siginfo signal{};
    if (sources[0].revents != 0 && read(signals_, &signal, sizeof signal) > 0) {
      for (const unsigned ending : {SIGTERM, SIGINT, SIGQUIT, SIGHUP}) {
        if (signal.ssi_signo == ending) stop();
      }
    }
    if (const auto now = Clock::now(); now > looked_at_ + 50ms) {
      looked_at_ = now;
      if (stopped_at_ && now > *stopped_at_ + kGrace) signal_descendants(SIGKILL);
      if (!stopped_at_ && is_launcher_gone()) stop();
    }
  }

  // Under srun our parent is a daemon, so we go by the mailbox, which is removed soon after the run is over.
  bool is_launcher_gone() const {
    if (start_.joins) return mailbox_.read(Message::over) || !mailbox_.read(Message::launcher);
    return std::to_string(getppid()) != launcher_;
  }

  void stop() {
    if (stopped_at_) return;
    stopped_at_ = Clock::now();
    signal_descendants(SIGTERM);
    signal_descendants(SIGCONT);
  }

  // A process that is stuck in a driver may never end.
  bool has_given_up() const { return stopped_at_ && Clock::now() > *stopped_at_ + kGrace + 30s; }

  const Mailbox& mailbox_;
  JobStart start_;
  std::optional<std::string> launcher_ = mailbox_.read(Message::launcher);
  pid_t first_ = 0;
  Descriptor signals_ = take_over_signals();
  ScratchFolder scratch_;  // held, so that we remove it if the launcher is killed
  std::optional<ServedView> served_;
  std::optional<int> status_;
  std::optional<Clock::time_point> stopped_at_;
  Clock::time_point looked_at_;
  bool succeeded_ = false, is_busy_ = false;
};

int end_as(int status) {
  if (!WIFSIGNALED(status)) return WEXITSTATUS(status);
  sigset_t none;
  sigemptyset(&none);
  prctl(PR_SET_DUMPABLE, 0);
  std::signal(WTERMSIG(status), SIG_DFL);
  raise(WTERMSIG(status));
  sigprocmask(SIG_SETMASK, &none, nullptr);
  return kNoVerdict;
}

}  // namespace

bool is_supervisor(const Strings& arguments) {
  return arguments.size() >= 4 && (arguments[0] == kSuperviseFlag || arguments[0] == kJoinFlag);
}

int supervise(const Strings& arguments) {
  const Mailbox mailbox(arguments[1]);
  const JobStart start{arguments[2], {arguments.begin() + 3, arguments.end()}, arguments[0] == kJoinFlag};
  std::string problem;
  try {
    const int status = Supervisor(mailbox, start).run();
    return end_as(status);
  } catch (const Unavailable& error) {
    problem = error.what();
  } catch (const std::bad_optional_access&) {
    problem = fmt::format("{} is out of reach, or the run is over; --out must be a folder that all machines share",
                          mailbox.folder());
  } catch (const std::exception& error) {
    problem = fmt::format("its private files cannot be kept ({}); name another folder with --out", error.what());
  }
  signal_descendants(SIGKILL);
  std::fputs(fmt::format("gradparity: {}\n", printable(problem)).c_str(), stderr);
  if (type_of(mailbox.folder()) == S_IFDIR) mailbox.send(Message::refused, problem);
  return kNoVerdict;
}

}  // namespace gradparity::isolation
