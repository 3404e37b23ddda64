#include "harness/run/reporter.h"

#include <atomic>
#include <csignal>
#include <semaphore.h>
#include <thread>
#include <unistd.h>

#include "harness/comm/watchdog.h"
#include "harness/diagnose/decision/sweep.h"
#include "harness/report/terminal.h"
#include "harness/run/commands.h"

namespace gradparity::run {
namespace {

// A handler may do little more than post a semaphore; a thread does the rest.
sem_t signalled;
std::mutex active_mutex;
Reporter* active = nullptr;
std::atomic<int> code_without_verdict = kNoVerdict;

// Unlike fmt::print, it does not throw where standard error is closed too.
void complain(std::string_view message) { std::fputs(("gradparity: " + printable(message) + "\n").c_str(), stderr); }

bool leads() { return launcher_rank().value_or(0) == 0; }

// It may fail, but never passes.
report::Report unfinished(report::Report report, const std::string& note) {
  report.notes.push_back(note);
  const bool failed = diagnose::decision::overall_verdict(report.runs) == diagnose::Verdict::fail;
  report.verdict = failed ? diagnose::Verdict::fail : diagnose::Verdict::inconclusive;
  return report;
}

void watch_signals() {
  sem_init(&signalled, 0, 0);
  std::thread([] {
    while (sem_wait(&signalled) != 0) {
    }
    if (!leads()) {
      // A launcher kills the job as soon as one process ends, so the others give the first time to write.
      std::this_thread::sleep_for(std::chrono::seconds(1));
      std::_Exit(code_without_verdict);
    }
    // Publishing, here or on the main thread, may be stuck on a pipe that nobody reads.
    const comm::Deadline deadline(5, [] { std::_Exit(code_without_verdict); });
    const std::scoped_lock lock(active_mutex);
    std::_Exit(active != nullptr ? active->end_early({.message = "interrupted by a signal"})
                                 : code_without_verdict.load());
  }).detach();
  const auto post = [](int) { sem_post(&signalled); };
  std::signal(SIGINT, post);
  std::signal(SIGTERM, post);
  // Under nohup there is no terminal. Its SIG_IGN cannot be asked for: UCX, which MPI loads, has already replaced it.
  std::signal(SIGHUP, SIG_IGN);
  if (std::ranges::any_of(std::array{STDIN_FILENO, STDOUT_FILENO, STDERR_FILENO}, isatty)) std::signal(SIGHUP, post);
}

}  // namespace

Reporter::Reporter(report::Outputs outputs, bool git_bisect) : outputs_(std::move(outputs)), git_bisect_(git_bisect) {
  code_without_verdict = git_bisect ? cli::for_git_bisect(kNoVerdict) : kNoVerdict;
  static std::once_flag once;
  std::call_once(once, watch_signals);
  const std::scoped_lock lock(active_mutex);
  active = this;
}

Reporter::~Reporter() {
  const std::scoped_lock lock(active_mutex);
  active = nullptr;
}

void Reporter::begin(report::Report plan) {
  const std::scoped_lock lock(mutex_);
  partial_ = std::move(plan);
}

void Reporter::starting(std::size_t index) {
  const std::scoped_lock lock(mutex_);
  current_ = index;
}

void Reporter::finished(std::size_t index, const report::Run& run) {
  const std::scoped_lock lock(mutex_);
  partial_->runs[index] = run;
  current_.reset();
  const Clock::time_point start = Clock::now();
  if (published_ || !leads() || start < next_draft_) return;
  report::save_draft(unfinished(*partial_, "this report was written before all runs had finished"), outputs_);
  // A sweep of many short runs spends at most a fifth of its time on drafts.
  next_draft_ = start + 5 * (Clock::now() - start);
}

void Reporter::publish(const report::Report& report) {
  const std::scoped_lock lock(mutex_);
  if (std::exchange(published_, report::exit_code(report::outcome_of(report)))) return;
  report::publish(report, outputs_);
}

int Reporter::end_early(const comm::Failure& failure) {
  const std::scoped_lock lock(mutex_);
  int code = kNoVerdict;
  if (report::is_terminal(STDERR_FILENO)) std::fputs("\n", stderr);  // ends the line of progress
  if (!published_ && partial_ && leads()) {
    report::Report& report = *partial_;
    if (current_)
      add_failure(failure, 0, Mesh(report.runs[*current_].judgement.mesh), report.runs[*current_].judgement);
    report = unfinished(std::move(report), "ended early: " + failure.message);
    code = *(published_ = report::exit_code(report.verdict));
    try {
      report::publish(report, outputs_);
    } catch (const std::exception& error) {
      complain(error.what());
    }
  } else {
    complain(failure.message);
  }
  return git_bisect_ ? cli::for_git_bisect(code) : code;
}

}  // namespace gradparity::run
