#include "harness/compare/kernel.h"

// The newest instruction sets add nothing for fp64 sums, and each one costs build time.
#define HWY_DISABLED_TARGETS (HWY_SSSE3 | HWY_SSE4 | ((HWY_AVX3 - 1) & ~HWY_AVX3))

// clang-format off
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "harness/compare/kernel.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>
// clang-format on

HWY_BEFORE_NAMESPACE();
namespace gradparity::compare::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;
using Doubles = hn::ScalableTag<double>;

// Widens whole vectors, and returns how many elements that was. Loading bytes makes any alignment fine.
template <class T, bool kAdd>
std::size_t widen_vectors(const std::byte* data, std::size_t count, double scale, double* HWY_RESTRICT out) {
  const Doubles d;
  const hn::Rebind<T, Doubles> stored;
  const hn::Repartition<std::uint8_t, decltype(stored)> bytes;
  const auto factor = hn::Set(d, scale);
  const std::size_t lanes = hn::Lanes(d);
  std::size_t i = 0;
  for (; i + lanes <= count; i += lanes) {
    const auto raw = hn::BitCast(stored, hn::LoadU(bytes, reinterpret_cast<const std::uint8_t*>(data) + i * sizeof(T)));
    hn::Vec<Doubles> wide;
    if constexpr (sizeof(T) == 8) {
      wide = raw;
    } else if constexpr (sizeof(T) == 4) {
      wide = hn::PromoteTo(d, raw);
    } else {
      wide = hn::PromoteTo(d, hn::PromoteTo(hn::Rebind<float, Doubles>(), raw));
    }
    wide = hn::Mul(wide, factor);
    hn::StoreU(kAdd ? hn::Add(wide, hn::LoadU(d, out + i)) : wide, d, out + i);
  }
  return i;
}

template <bool kAdd>
void widen_as(const std::byte* data, DType dtype, std::size_t count, double scale, double* out) {
  std::size_t done = 0;
  if (dtype == DType::fp64) done = widen_vectors<double, kAdd>(data, count, scale, out);
  if (dtype == DType::fp32) done = widen_vectors<float, kAdd>(data, count, scale, out);
  if (dtype == DType::bf16) done = widen_vectors<hwy::bfloat16_t, kAdd>(data, count, scale, out);
  for (std::size_t i = done; i < count; ++i)
    out[i] = (kAdd ? out[i] : 0) + scale * load(data + i * size_of(dtype), dtype);
}

void widen_values(const std::byte* data, DType dtype, std::size_t count, double scale, bool add, double* out) {
  (add ? widen_as<true> : widen_as<false>)(data, dtype, count, scale, out);
}

Moments sum_moments(const double* a, const double* b, std::size_t count) {
  const Doubles d;
  auto aa = hn::Zero(d), bb = aa, ab = aa, dd = aa, peak_d = aa, peak_b = aa;
  const std::size_t lanes = hn::Lanes(d);
  for (std::size_t i = 0; i < count; i += lanes) {
    const bool full = HWY_LIKELY(i + lanes <= count);
    const auto x = full ? hn::LoadU(d, a + i) : hn::LoadN(d, a + i, count - i);
    const auto y = full ? hn::LoadU(d, b + i) : hn::LoadN(d, b + i, count - i);
    const auto difference = hn::Sub(x, y);
    aa = hn::MulAdd(x, x, aa);
    bb = hn::MulAdd(y, y, bb);
    ab = hn::MulAdd(x, y, ab);
    dd = hn::MulAdd(difference, difference, dd);
    peak_d = hn::Max(peak_d, hn::Abs(difference));
    peak_b = hn::Max(peak_b, hn::Abs(y));
  }
  return {hn::ReduceSum(d, aa), hn::ReduceSum(d, bb),     hn::ReduceSum(d, ab),
          hn::ReduceSum(d, dd), hn::ReduceMax(d, peak_d), hn::ReduceMax(d, peak_b)};
}

}  // namespace gradparity::compare::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace gradparity::compare {

HWY_EXPORT(widen_values);
HWY_EXPORT(sum_moments);

void widen(const std::byte* data, DType dtype, std::size_t count, double scale, bool add, double* out) {
  HWY_DYNAMIC_DISPATCH(widen_values)(data, dtype, count, scale, add, out);
}

Moments moments_of(const double* a, const double* b, std::size_t count) {
  return HWY_DYNAMIC_DISPATCH(sum_moments)(a, b, count);
}

}  // namespace gradparity::compare
#endif
