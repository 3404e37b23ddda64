// The fold on the threads of the caller's OpenMP runtime. Those spin for a while after PyTorch's last operator, so
// threads of our own would have to share their cores.

#include <algorithm>
#include <atomic>

#include "harness/capture/fold.h"

namespace gradparity::capture {
namespace {

// Not the number of threads, so that the sums' last bits do not depend on that.
constexpr std::int64_t kParts = 16;

struct Work {
  const char* data;
  int bytes;
  std::int64_t runs, length;
  const std::int64_t* starts;
  std::atomic<std::int64_t> next{0};
  std::array<Folded, kParts> parts{};
};

void take_parts(void* shared) {
  Work& work = *static_cast<Work*>(shared);
  const std::int64_t all = work.runs * work.length;
  for (std::int64_t part = work.next++; part < kParts; part = work.next++) {
    for (std::int64_t at = all * part / kParts, end = all * (part + 1) / kParts; at < end;) {
      const std::int64_t run = at / work.length, into = at % work.length, start = work.starts[run] + into;
      const std::int64_t runs = into == 0 ? std::max<std::int64_t>(1, (end - at) / work.length) : 1;
      const std::int64_t length = std::min(work.length - into, end - at);
      gradparity_fold(work.data + at * work.bytes, work.bytes, runs, length, runs > 1 ? work.starts + run : &start,
                      &work.parts[part]);
      at += runs * length;
    }
  }
}

}  // namespace
}  // namespace gradparity::capture

void gradparity_fold_in_team(const void* data, int bytes, std::int64_t runs, std::int64_t length,
                             const std::int64_t* starts, gradparity::capture::Folded* sums,
                             gradparity::capture::Team team, unsigned threads) {
  using namespace gradparity::capture;
  Work work{static_cast<const char*>(data), bytes, runs, length, starts};
  team != nullptr&& threads > 1 ? team(take_parts, &work, std::min<unsigned>(threads, kParts), 0) : take_parts(&work);
  for (const Folded& part : work.parts) add(*sums, part);
}
