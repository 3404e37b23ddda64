// The inner loop of a sketch. It needs no other code, so the Python recorder loads it too, as a library of its own.
// docs/capture-format.md specifies what it computes.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>

namespace gradparity::capture {

constexpr int kBuckets = 512;

// The hash behind every sign, bucket and sampled position.
constexpr std::uint32_t mix(std::uint32_t x) {
  x = (x ^ x >> 16U) * 0x45d9f3bU;
  x = (x ^ x >> 16U) * 0x45d9f3bU;
  return x ^ x >> 16U;
}

// Sums over some of a tensor's elements. NaNs and infinities are counted, and otherwise taken for zeros.
struct Folded {
  std::array<double, kBuckets> buckets{};
  double squares = 0, absolutes = 0, peak = 0, nans = 0, infinities = 0;
};

// Adds the sketch of other elements, or of another term, whose values are multiplied by `factor`.
inline void add(Folded& sums, const Folded& more, double factor = 1) {
  for (int b = 0; b < kBuckets; ++b) sums.buckets[b] += more.buckets[b] * factor;
  sums.squares += more.squares * (factor * factor);
  sums.absolutes += more.absolutes * std::abs(factor);
  sums.peak = std::max(sums.peak, more.peak * std::abs(factor));
  sums.nans += more.nans;
  sums.infinities += more.infinities;
}

// GOMP_parallel, which every OpenMP runtime exports.
using Team = void (*)(void (*work)(void*), void* argument, unsigned threads, unsigned flags);

}  // namespace gradparity::capture

// Adds `runs` stretches of `length` values to `sums`. They follow each other in `data`, and stretch r begins at
// `starts[r]` in the flattened tensor. `bytes` is 8 for fp64, 4 for fp32 and 2 for bf16.
extern "C" void gradparity_fold(const void* data, int bytes, std::int64_t runs, std::int64_t length,
                                const std::int64_t* starts, gradparity::capture::Folded* sums);

// The same on so many threads of a team, which may be null.
extern "C" void gradparity_fold_in_team(const void* data, int bytes, std::int64_t runs, std::int64_t length,
                                        const std::int64_t* starts, gradparity::capture::Folded* sums,
                                        gradparity::capture::Team team, unsigned threads);
