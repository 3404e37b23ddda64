// Measuring waits, and ending a process that cannot unwind.
#pragma once

#include <chrono>
#include <condition_variable>
#include <functional>
#include <mutex>
#include <thread>

#include "harness/comm/world.h"

namespace gradparity::comm {

// For loops that wake several times a second. A long gap means that this process was itself suspended, as by Ctrl-Z,
// and is not held against the others.
class Stopwatch {
 public:
  double lap();  // seconds since the last lap
  double total() { return lap(), total_; }

 private:
  std::chrono::steady_clock::time_point last_ = std::chrono::steady_clock::now();
  double total_ = 0;
};

// Guards a call that has no time-out of its own: runs `expired` on another thread unless it is destroyed in time.
class Deadline {
 public:
  Deadline(double seconds, std::function<void()> expired);
  ~Deadline();

 private:
  std::mutex mutex_;
  std::condition_variable wake_;
  bool met_ = false;
  std::thread thread_;
};

// Lets `on_fatal` save what there is, or prints the message if there is none. Gives the exit code, which is never 0.
// End with _Exit, since the stuck threads may still use what destructors would free.
int report_fatal(const WorldOptions& options, const Failure& failure);

}  // namespace gradparity::comm
