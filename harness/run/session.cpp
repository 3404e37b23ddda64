#include "harness/run/session.h"

#include <csignal>
#include <semaphore.h>
#include <thread>

#include "harness/run/outcome.h"

namespace gradparity::run {
namespace {

// A handler may do little more than post a semaphore; a thread does the rest.
sem_t signalled;
std::mutex active_mutex;
Session* active = nullptr;

void watch_signals() {
  sem_init(&signalled, 0, 0);
  std::thread([] {
    while (sem_wait(&signalled) != 0) {
    }
    // A launcher kills the job as soon as one process ends, so the others give the first time to write.
    if (comm::launched_process().value_or(0) != 0) std::this_thread::sleep_for(std::chrono::seconds(1));
    const std::scoped_lock lock(active_mutex);
    std::_Exit(active != nullptr ? active->end_early({.message = "interrupted by a signal"}) : kNoVerdict);
  }).detach();
  for (int signal : {SIGINT, SIGTERM, SIGHUP}) std::signal(signal, [](int) { sem_post(&signalled); });
}

}  // namespace

Session::Session(report::Outputs outputs, bool git_bisect) : outputs_(std::move(outputs)), git_bisect_(git_bisect) {
  static std::once_flag once;
  std::call_once(once, watch_signals);
  const std::scoped_lock lock(active_mutex);
  active = this;
}

Session::~Session() {
  const std::scoped_lock lock(active_mutex);
  active = nullptr;
}

void Session::begin(report::Report plan) {
  const std::scoped_lock lock(mutex_);
  partial_ = std::move(plan);
}

void Session::starting(std::size_t index) {
  const std::scoped_lock lock(mutex_);
  current_ = index;
}

void Session::finished(std::size_t index, const report::Run& run) {
  const std::scoped_lock lock(mutex_);
  partial_->runs[index] = run;
  current_.reset();
}

void Session::publish(const report::Report& report) {
  const std::scoped_lock lock(mutex_);
  if (std::exchange(published_, report::exit_code(report.verdict))) return;
  report::publish(report, outputs_);
}

int Session::end_early(const comm::Failure& failure) {
  const std::scoped_lock lock(mutex_);
  const bool leads = comm::launched_process().value_or(0) == 0;
  int code = kNoVerdict;
  if (!published_ && partial_ && leads) {
    report::Report& report = *partial_;
    if (current_)
      add_failure(failure, 0, Mesh(report.runs[*current_].judgement.mesh), report.runs[*current_].judgement);
    report.notes.push_back("ended early: " + failure.message);
    const bool failed = report::overall_verdict(report.runs) == diagnose::Verdict::fail;
    report.verdict = failed ? diagnose::Verdict::fail : diagnose::Verdict::inconclusive;
    code = *(published_ = report::exit_code(report.verdict));
    try {
      report::publish(report, outputs_);
    } catch (const std::exception& error) {
      fmt::print(stderr, "gradparity: {}\n", printable(error.what()));
    }
  } else if (leads || failure.kind == comm::Failure::Kind::timeout) {
    fmt::print(stderr, "gradparity: {}\n", printable(failure.message));
  }
  return git_bisect_ ? cli::for_git_bisect(code) : code;
}

}  // namespace gradparity::run
