// Random numbers as a pure function of a key and a position, so that every rank can make any part of any tensor.
#pragma once

#include <cstdint>
#include <string_view>

#include "reference/tensor.h"

namespace gradparity::reference {

class Random {
 public:
  explicit Random(Index seed) : key_(mix(static_cast<std::uint64_t>(seed))) {}

  // An independent stream.
  Random fork(Index number) const { return Random(static_cast<Index>(bits(number))); }
  Random fork(std::string_view name) const;

  double uniform(Index position) const { return static_cast<double>(bits(position) >> 11U) * 0x1p-53; }  // in [0, 1)
  Index below(Index position, Index limit) const { return static_cast<Index>(bits(position) % limit); }

  // On the CPU: uniformly distributed fp32 values, and int64 values from 0 to limit - 1.
  Tensor values(const Shape& shape, double mean = 0, double deviation = 1) const;
  Tensor integers(const Shape& shape, Index limit) const;

  // For the part `box` of a tensor of shape `whole`, on the CPU: true where uniform(flat position) >= p.
  Tensor mask(const Shape& whole, const Box& box, double p) const;

 private:
  // SplitMix64's finaliser and increment.
  static std::uint64_t mix(std::uint64_t x) {
    x = (x ^ (x >> 30U)) * 0xbf58476d1ce4e5b9;
    x = (x ^ (x >> 27U)) * 0x94d049bb133111eb;
    return x ^ (x >> 31U);
  }
  std::uint64_t bits(Index position) const {
    return mix(key_ + (static_cast<std::uint64_t>(position) + 1) * 0x9e3779b97f4a7c15);
  }

  std::uint64_t key_;
};

}  // namespace gradparity::reference
