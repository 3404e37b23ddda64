#include "harness/core/parallel.h"

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <exception>
#include <mutex>
#include <sched.h>
#include <system_error>
#include <thread>
#include <vector>

namespace gradparity::inline core {
namespace {

int thread_limit() {
  if (const char* text = std::getenv("GRADPARITY_THREADS"))
    return std::clamp(std::strtol(text, nullptr, 10), 1L, 1024L);
  cpu_set_t allowed;
  return sched_getaffinity(0, sizeof allowed, &allowed) == 0 ? CPU_COUNT(&allowed) : 1;
}

// Cores that no loop uses. One count serves the process, so that nested loops do not oversubscribe it.
std::atomic<int>& spare_cores() {
  static std::atomic<int> spare = thread_limit() - 1;
  return spare;
}

bool take_core() {
  int spare = spare_cores();
  return spare > 0 && spare_cores().compare_exchange_strong(spare, spare - 1);
}

}  // namespace

void parallel_for(std::size_t count, const std::function<void(std::size_t)>& work) {
  std::atomic<std::size_t> next = 0;
  std::mutex mutex;
  std::exception_ptr error;
  std::size_t failed = count;
  const auto run = [&](std::size_t i) {
    try {
      work(i);
    } catch (...) {
      const std::scoped_lock lock(mutex);
      next = count;
      if (i < failed) error = std::current_exception();
      failed = std::min(failed, i);
    }
  };
  const auto help = [&] {
    for (std::size_t i = next++; i < count; i = next++) run(i);
    ++spare_cores();
  };

  std::vector<std::jthread> helpers;
  for (std::size_t i = next++; i < count; i = next++) {
    while (i + 1 + helpers.size() < count && take_core()) {
      try {
        helpers.emplace_back(help);
      } catch (const std::system_error&) {
        break;  // no thread is to be had, so the core stays taken
      }
    }
    run(i);
  }
  if (!helpers.empty()) {
    ++spare_cores();  // while this thread waits, a helper's inner loop may use its core
    helpers.clear();
    --spare_cores();
  }
  if (error) std::rethrow_exception(error);
}

}  // namespace gradparity::inline core
