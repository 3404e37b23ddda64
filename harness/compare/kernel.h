// The inner loops, in the vector instructions that the processor has.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>

#include "harness/core/dtype.h"

namespace gradparity::compare {

// Sums over the elements of a tensor `a` and its baseline `b`, in fp64.
struct Moments {
  double aa = 0, bb = 0, ab = 0;
  double dd = 0;                  // of a - b, summed apart since the others cancel
  double peak_d = 0, peak_b = 0;  // the largest magnitudes

  Moments& operator+=(const Moments& more) {
    *this = {aa + more.aa,
             bb + more.bb,
             ab + more.ab,
             dd + more.dd,
             std::max(peak_d, more.peak_d),
             std::max(peak_b, more.peak_b)};
    return *this;
  }
  double norm() const { return std::sqrt(aa); }
  double baseline() const { return std::sqrt(bb); }
  double distance() const { return std::sqrt(dd); }

  // The factor f for which f * b is nearest to a.
  double fit() const { return bb > 0 ? ab / bb : 0; }
};

// out = scale * data, or out += scale * data. `data` need not be aligned.
void widen(const std::byte* data, DType dtype, std::size_t count, double scale, bool add, double* out);

Moments moments_of(const double* a, const double* b, std::size_t count);

// The same of bf16 values, which need not be aligned. Their products are exact in fp32, and no more than 64 are summed
// in it, so each sum is within 4e-6 at worst, unless squares leave fp32's range.
Moments moments_of_bf16(const std::byte* a, const std::byte* b, std::size_t count);

}  // namespace gradparity::compare
