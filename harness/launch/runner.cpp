#include "harness/launch/runner.h"

#include <atomic>
#include <csignal>
#include <cstdio>
#include <sys/prctl.h>

#include "harness/core/error.h"
#include "harness/isolation/mailbox.h"
#include "harness/isolation/protection.h"

namespace gradparity::launch {
namespace {

namespace fs = std::filesystem;
using isolation::Message;

std::atomic<bool> interrupted = false;

// The command has a session of its own, so the terminal's signals reach only us.
void catch_interrupts() {
  for (const int number : {SIGINT, SIGTERM, SIGQUIT, SIGHUP}) {
    if (std::signal(number, [](int) { interrupted = true; }) == SIG_IGN && number == SIGHUP)
      std::signal(number, SIG_IGN);  // under nohup
  }
  // `gradparity.check` names its process, since nobody would read the verdict once that is killed.
  constexpr const char* kCaller = "GRADPARITY_CALLER";
  if (const char* caller = std::getenv(kCaller)) {
    prctl(PR_SET_PDEATHSIG, SIGTERM);
    if (kill(static_cast<pid_t>(std::strtol(caller, nullptr, 10)), 0) != 0 && errno == ESRCH) interrupted = true;
    unsetenv(kCaller);
  }
}

bool shows_a_refusal(const std::string& output) {
  return matches_any({"*Permission denied*", "*permission denied*", "*Operation not permitted*"}, output);
}

// How a write to a read-only file or map fails where no supervisor sees it, as when `read` fills the map.
bool shows_a_failed_write(const std::string& output) {
  return matches_any({"*Bad address*", "*Bad file descriptor*", "*egmentation fault*", "*exited unexpectedly*"},
                     output);
}

}  // namespace

struct Runner::Start {
  Result result;
  std::optional<std::string> needs_copy;
};

Runner::Runner(const Path& folder, std::string_view flag, Sharing sharing) {
  catch_interrupts();
  try {
    fs::create_directories(folder);
    scratch_.emplace(fs::canonical(folder) / ".gradparity-scratch");
    if (sharing == Sharing::with_a_leader) {
      nodes_.emplace(*scratch_);
    } else if (!scratch_->claim(sharing == Sharing::with_other_nodes)) {
      throw InputError("{} {}: another run of gradparity is using it; wait for that to end, or name another folder",
                       flag, folder.string());
    }
    std::string name = scratch_->path() + "/XXXXXX";
    if (mkdtemp(name.data()) == nullptr) isolation::fail(errno);
    work_ = name;
    views_ = sharing == Sharing::with_other_nodes ? Path(scratch_->path()) : work_;
  } catch (const std::system_error& error) {
    throw InputError("{} {}: {}; name a folder that can be written, on a file system with locks", flag, folder.string(),
                     error.code().message());
  }
}

Result Runner::run(const Command& command) {
  constexpr std::size_t kMostSingleCopies = 3;  // a job that changes many files would otherwise start once for each
  for (Strings copied;;) {
    auto [result, needs_copy] = start(command, copied);
    if (!needs_copy || interrupted) return result;
    say(fmt::format("the job seems to change {} in place, so it starts again with its own copy", *needs_copy));
    copied.push_back(copied.size() < kMostSingleCopies ? *needs_copy : "/");
  }
}

int Runner::follow(const std::map<std::string, Strings>& commands) {
  say("another node leads this job, and will give the verdict");
  const auto progress = [&] {
    return nodes_->is_stopped() || nodes_->is_leader_gone() ? Progress::given_up : Progress::running;
  };
  while (const auto start = nodes_->next(is_interrupted)) {
    const Result result = run({.arguments = commands.at(start->part),
                               .environment = start->environment,
                               .progress = progress,
                               .view = start->view});
    if (!result.refusal.empty()) say("this node's share was stopped: " + result.refusal);
    if (!result.problem.empty() && result.problem != "stopped") {
      const std::size_t shown = std::min<std::size_t>(result.output.size(), 2000);
      say(fmt::format("this node's share ended ({}): {}", result.problem,
                      result.output.substr(result.output.size() - shown)));
    }
  }
  return exit_code_of_leader();
}

int Runner::exit_code_of_leader() {
  while (!nodes_->is_leader_gone() && nodes_->next(is_interrupted)) continue;
  if (const auto code = nodes_->exit_code()) return *code;
  throw Unavailable("the leading node gave no verdict; see its output, and that all nodes share --out");
}

Runner::Start Runner::start(const Command& command, const Strings& copied) {
  if (command.prepare) command.prepare();
  const isolation::Mailbox mailbox(work_ / fmt::format("mailbox-{}", ++starts_));
  fs::create_directory(mailbox.folder());
  Strings own{scratch_->path()};
  for (const Path& folder : command.own_folders) own.push_back(fs::canonical(folder));
  mailbox.send(Message::launcher, std::to_string(getpid()));
  mailbox.send(Message::scratch, scratch_->path());
  Path view = command.files == Files::of_the_last ? kept_view_ : views_ / fmt::format("view-{}", starts_);
  if (follows()) view = command.view;
  const bool is_followed = nodes_ && nodes_->leads() && !command.part.empty();
  if (is_followed) nodes_->announce({command.part, command.environment, view});
  if (command.files == Files::kept) kept_.emplace(kept_view_ = view);
  mailbox.send(Message::view, view.native());
  mailbox.send_list(Message::own_folders, own);
  mailbox.send_list(Message::copy_at_once, copied);

  // What the job does once it has been asked to stop, as in a handler for SIGTERM, does not count.
  Start ended;
  std::exception_ptr error;
  bool stopped = false;
  const auto read_mail = [&] {
    ended.result.refusal = mailbox.read(Message::refused).value_or("");
    ended.needs_copy = ended.result.refusal.empty() ? mailbox.read(Message::needs_copy) : std::nullopt;
    return !ended.result.refusal.empty() || ended.needs_copy;
  };
  const auto must_stop = [&] {
    try {
      const Progress progress = command.progress();
      const bool cut_short = read_mail() || interrupted;
      if (progress == Progress::finished && !cut_short) mailbox.send(Message::finished);
      stopped = cut_short || progress != Progress::running;
    } catch (const std::exception&) {
      error = std::current_exception();
    }
    return stopped || error;
  };
  Strings arguments{isolation::own_program(), isolation::kSuperviseFlag, mailbox.folder(), command.arguments.at(0)};
  arguments.insert(arguments.end(), command.arguments.begin(), command.arguments.end());
  static_cast<Ending&>(ended.result) = run_child({arguments, command.environment, must_stop});
  if (is_followed) nodes_->stop();

  if (error) std::rethrow_exception(error);
  if (!stopped) read_mail();
  if (const auto why = mailbox.read(Message::cannot_start); why && ended.result.refusal.empty())
    throw InputError("cannot start {}: {}; check the command", command.arguments[0], *why);
  Result& result = ended.result;
  const bool has_failed = !stopped && !result.problem.empty();
  if (has_failed && !ended.needs_copy && shows_a_failed_write(result.output))
    ended.needs_copy = mailbox.read(Message::lent);
  const bool diverted = mailbox.read(Message::diverted).has_value();
  if (result.refusal.empty()) result.protection = diverted ? "diverted" : "private_view";
  if (diverted && has_failed && shows_a_refusal(result.output)) {
    result.problem +=
        "; the kernel may have refused it a write, to the path that its output names. Where ptrace is forbidden, only "
        "writes through the C library are diverted, so allow ptrace or leave that write out";
  }
  isolation::remove_tree(mailbox.folder());
  return ended;
}

bool is_interrupted() { return interrupted; }

std::string describe_protection(std::string_view protection) {
  return protection == "diverted"
             ? "ptrace is forbidden here, so the job's writes were diverted to private copies, and "
               "the kernel refused any others"
             : "the job wrote to a private view of the files, which was thrown away";
}

void say(const std::string& text) { std::fputs(fmt::format("gradparity: {}\n", printable(text)).c_str(), stderr); }

}  // namespace gradparity::launch
