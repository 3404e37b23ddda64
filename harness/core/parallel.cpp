#include "harness/core/parallel.h"

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <exception>
#include <future>
#include <mutex>
#include <sched.h>
#include <system_error>
#include <taskflow/taskflow.hpp>
#include <unistd.h>

namespace gradparity::inline core {
namespace {

int thread_limit() {
  if (const char* text = std::getenv("GRADPARITY_THREADS"))
    return std::clamp(std::strtol(text, nullptr, 10), 1L, 1024L);
  cpu_set_t allowed;
  return sched_getaffinity(0, sizeof allowed, &allowed) == 0 ? CPU_COUNT(&allowed) : 1;
}

// One pool serves the process, so that nested loops do not oversubscribe it. Its idle threads sleep. Null where loops
// must run serially: on one core, when no threads are to be had, and in a forked child, which has none of them.
tf::Executor* pool() {
  static const pid_t kOwner = getpid();
  static tf::Executor* const kPool = []() -> tf::Executor* {
    try {
      const int threads = thread_limit();
      return threads > 1 ? new tf::Executor(threads) : nullptr;  // never destroyed: a loop may be running at exit
    } catch (const std::system_error&) {
      return nullptr;
    }
  }();
  return getpid() == kOwner ? kPool : nullptr;
}

// Any number of threads take part, at any time. One that comes after the last index was taken does nothing.
class Loop {
 public:
  Loop(std::size_t count, const std::function<void(std::size_t)>& work) : count_(count), work_(work), failed_(count) {}

  void take_part() {
    for (std::size_t i = next_++; i < count_; i = next_++) {
      try {
        if (i < failed_) work_(i);
      } catch (...) {
        const std::scoped_lock lock(mutex_);
        if (i < failed_) std::tie(failed_, error_) = std::pair(i, std::current_exception());
      }
      if (++done_ == count_) finished_.set_value();
    }
  }

  void wait() {
    finished_.get_future().wait();
    if (error_) std::rethrow_exception(std::exchange(error_, nullptr));
  }

 private:
  std::size_t count_;
  const std::function<void(std::size_t)>& work_;
  std::atomic<std::size_t> next_ = 0, done_ = 0, failed_;
  std::mutex mutex_;
  std::exception_ptr error_;
  std::promise<void> finished_;
};

}  // namespace

// Taskflow's own nested loop spins while it waits, and runs other tasks inside the caller's, under the locks that
// the caller holds. So the pool only lends its threads, and a caller that has nothing left to take sleeps.
void parallel_for(std::size_t count, const std::function<void(std::size_t)>& work) {
  tf::Executor* const executor = count > 1 ? pool() : nullptr;
  if (executor == nullptr) {
    for (std::size_t i = 0; i < count; ++i) work(i);
    return;
  }
  const auto loop = std::make_shared<Loop>(count, work);
  const bool nested = executor->this_worker_id() >= 0;
  for (std::size_t helper = nested ? 1 : 0; helper < std::min(count, executor->num_workers()); ++helper) {
    try {
      executor->silent_async([loop] { loop->take_part(); });
    } catch (const std::bad_alloc&) {
      loop->take_part();  // unwinding now would pull `work` from under the helpers
    }
  }
  if (nested) loop->take_part();
  loop->wait();
}

}  // namespace gradparity::inline core
