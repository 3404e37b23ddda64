#include "harness/capture/fold.h"

#include <cmath>
#include <cstring>

// The compiler's own vectors, and not Highway's, whose dispatch is a library that the recorder would have to find.
#if defined(__x86_64__) && !defined(GRADPARITY_SANITIZED)
#define GRADPARITY_VECTORISED __attribute__((target_clones("avx2", "default")))
#else
#define GRADPARITY_VECTORISED
#endif

namespace gradparity::capture {
namespace {

constexpr std::int64_t kLanes = 4, kPageBytes = 4096;
using Doubles = double __attribute__((vector_size(8 * kLanes)));
using Masks = std::int64_t __attribute__((vector_size(8 * kLanes)));
using Floats = float __attribute__((vector_size(4 * kLanes)));
using Words = std::uint32_t __attribute__((vector_size(4 * kLanes)));
using Halves = std::uint16_t __attribute__((vector_size(2 * kLanes)));

constexpr auto kSigns = [] {
  std::array<double, kBuckets> signs{};
  for (std::uint32_t offset = 0; offset < kBuckets; ++offset) signs[offset] = (mix(2 * offset) & 1U) != 0 ? -1 : 1;
  return signs;
}();

// A segment is turned by up to twice its length, and what passes the end comes round with its sign changed. Three
// lengths of bins spare the loop that test.
struct Sums {
  std::array<double, std::size_t{3} * kBuckets> bins{};
  Doubles squares{}, absolutes{}, peaks{};
  double nans = 0, infinities = 0;
};

// Up to kLanes values, the rest being zeros.
template <int kBytes>
[[gnu::always_inline]] inline void widen(const char* data, std::int64_t count, Doubles& values) {
  if constexpr (kBytes == 8) {
    values = Doubles{};
    std::memcpy(&values, data, count * kBytes);
  } else if constexpr (kBytes == 4) {
    Floats floats{};
    std::memcpy(&floats, data, count * kBytes);
    values = __builtin_convertvector(floats, Doubles);
  } else {
    Halves halves{};
    std::memcpy(&halves, data, count * kBytes);
    const Words words = __builtin_convertvector(halves, Words) << 16U;
    values = __builtin_convertvector(reinterpret_cast<Floats>(words), Doubles);
  }
}

template <int kBytes, bool kCareful>
[[gnu::always_inline]] inline void fold_segment(const char* data, std::int64_t count, const double* signs, double* bins,
                                                Sums& sums) {
  Doubles squares{}, absolutes{}, peaks{};
  const auto add = [&](std::int64_t at, std::int64_t lanes) __attribute__((always_inline)) {
    Doubles values, sign{}, bin{};
    __builtin_prefetch(data + at * kBytes + kPageBytes);  // the processor's own stops at the end of a page
    widen<kBytes>(data + at * kBytes, lanes, values);
    for (int lane = 0; kCareful && lane < kLanes; ++lane) {
      if (std::isfinite(values[lane])) continue;
      ++(std::isnan(values[lane]) ? sums.nans : sums.infinities);
      values[lane] = 0;
    }
    std::memcpy(&sign, signs + at, lanes * sizeof(double));
    std::memcpy(&bin, bins + at, lanes * sizeof(double));
    bin += sign * values;
    std::memcpy(bins + at, &bin, lanes * sizeof(double));
    const auto magnitudes = reinterpret_cast<Doubles>(reinterpret_cast<Masks>(values) & INT64_MAX);
    squares += values * values;
    absolutes += magnitudes;
    peaks = peaks > magnitudes ? peaks : magnitudes;
  };
  std::int64_t at = 0;
  for (; at + kLanes <= count; at += kLanes) add(at, kLanes);
  for (; at < count; ++at) add(at, 1);
  sums.squares += squares;
  sums.absolutes += absolutes;
  sums.peaks = sums.peaks > peaks ? sums.peaks : peaks;
}

struct Runs {
  const char* data;
  std::int64_t count, length;
  const std::int64_t* starts;
};

template <int kBytes, bool kCareful>
[[gnu::always_inline]] inline void fold_runs(const Runs& runs, Sums& sums) {
  const char* data = runs.data;
  for (std::int64_t run = 0; run < runs.count; ++run) {
    for (std::int64_t at = runs.starts[run], end = at + runs.length; at < end;) {
      const std::int64_t offset = at % kBuckets, count = std::min(kBuckets - offset, end - at);
      const std::uint32_t turn = mix(static_cast<std::uint32_t>(2 * (at / kBuckets) + 1)) % (2 * kBuckets);
      fold_segment<kBytes, kCareful>(data, count, &kSigns[offset], &sums.bins[turn + offset], sums);
      at += count;
      data += count * kBytes;
    }
  }
}

template <bool kCareful>
[[gnu::always_inline]] inline void fold_any(const Runs& runs, int bytes, Sums& sums) {
  if (bytes == 8) fold_runs<8, kCareful>(runs, sums);
  if (bytes == 4) fold_runs<4, kCareful>(runs, sums);
  if (bytes == 2) fold_runs<2, kCareful>(runs, sums);
}

GRADPARITY_VECTORISED void fold_finite(const Runs& runs, int bytes, Sums& sums) { fold_any<false>(runs, bytes, sums); }

double total(const Doubles& lanes) { return (lanes[0] + lanes[1]) + (lanes[2] + lanes[3]); }

}  // namespace
}  // namespace gradparity::capture

void gradparity_fold(const void* data, int bytes, std::int64_t runs, std::int64_t length, const std::int64_t* starts,
                     gradparity::capture::Folded* sums) {
  using namespace gradparity::capture;
  const Runs all{static_cast<const char*>(data), runs, length, starts};
  Sums own;
  fold_finite(all, bytes, own);
  if (!std::isfinite(total(own.absolutes))) {
    own = {};
    fold_any<true>(all, bytes, own);
  }
  for (int b = 0; b < kBuckets; ++b)
    sums->buckets[b] += own.bins[b] - own.bins[b + kBuckets] + own.bins[b + 2 * kBuckets];
  sums->squares += total(own.squares);
  sums->absolutes += total(own.absolutes);
  for (int lane = 0; lane < kLanes; ++lane) sums->peak = std::max(sums->peak, own.peaks[lane]);
  sums->nans += own.nans;
  sums->infinities += own.infinities;
}
