// Saves what a command has finished if it must end at once: on a signal, or when a rank is frozen.
#pragma once

#include <chrono>
#include <mutex>

#include "harness/cli/options.h"
#include "harness/comm/world.h"
#include "harness/report/report.h"

namespace gradparity::run {

class Reporter {
 public:
  Reporter(report::Outputs outputs, bool git_bisect);
  Reporter(const Reporter&) = delete;
  Reporter& operator=(const Reporter&) = delete;
  ~Reporter();

  // The report so far: the plan, then each run as it starts and ends. A finished run reaches the files at once, since
  // nothing can be saved on SIGKILL.
  void begin(report::Report plan);
  void starting(std::size_t index);
  void finished(std::size_t index, const report::Run& run);

  // Publishes the whole report, unless an early ending got there first.
  void publish(const report::Report& report);

  // Publishes the finished runs, with no verdict for the others, and gives the exit code. Any thread may call it.
  int end_early(const comm::Failure& failure);

 private:
  using Clock = std::chrono::steady_clock;

  report::Outputs outputs_;
  bool git_bisect_;
  std::mutex mutex_;
  std::optional<report::Report> partial_;
  std::optional<std::size_t> current_;
  Clock::time_point next_draft_;
  std::optional<int> published_;  // the exit code
};

}  // namespace gradparity::run
