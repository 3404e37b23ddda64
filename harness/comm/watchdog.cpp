#include "harness/comm/watchdog.h"

#include <cstdio>
#include <cstdlib>
#include <utility>

#include "harness/comm/referee.h"
#include "harness/core/error.h"
#include "harness/core/text.h"

namespace gradparity::comm {

double Stopwatch::lap() {
  const auto now = std::chrono::steady_clock::now();
  const double seconds = std::min(0.5, std::chrono::duration<double>(now - std::exchange(last_, now)).count());
  total_ += seconds;
  return seconds;
}

Deadline::Deadline(double seconds, std::function<void()> expired)
    : thread_([this, seconds, expired = std::move(expired)] {
        std::unique_lock lock(mutex_);
        for (Stopwatch watch; watch.total() < seconds;) {
          if (wake_.wait_for(lock, std::chrono::milliseconds(100), [&] { return met_; })) return;
        }
        expired();
      }) {}

Deadline::~Deadline() {
  {
    const std::lock_guard lock(mutex_);
    met_ = true;
  }
  wake_.notify_one();
  thread_.join();
}

int report_fatal(const WorldOptions& options, const Failure& failure) {
  int code = kNoVerdict;
  const auto error = error_of([&] {
    // Saving may block, on a full pipe or on a lock that a stuck rank holds.
    const Deadline deadline(20, [] { std::_Exit(kNoVerdict); });
    if (options.on_fatal) code = options.on_fatal(failure);
    std::fflush(nullptr);
  });
  if (error || !options.on_fatal) std::fprintf(stderr, "gradparity: %s\n", printable(failure.message).c_str());
  if (error) std::fprintf(stderr, "gradparity: %s\n", printable(*error).c_str());
  return code == kParity ? kNoVerdict : code;
}

}  // namespace gradparity::comm
