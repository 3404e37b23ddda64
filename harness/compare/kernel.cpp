#include "harness/compare/kernel.h"

// The newest instruction sets add nothing for these sums, and each one costs build time.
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

#if HWY_TARGET == HWY_SCALAR
// Without vectors there is nothing to gain, and sums that are not finite make the caller widen the values.
Moments sum_bf16_moments(const std::byte* /*a*/, const std::byte* /*b*/, std::size_t /*count*/) { return {NAN}; }
#else
HWY_INLINE hn::Vec<Doubles> add_widened(hn::Vec<Doubles> sum, hn::Vec<hn::ScalableTag<float> > terms) {
  return hn::Add(sum, hn::Add(hn::PromoteLowerTo(Doubles(), terms), hn::PromoteUpperTo(Doubles(), terms)));
}

// Two bf16 values share 32 bits, so a mask gives one of them as a float and a shift the other. The order is no matter.
Moments sum_bf16_moments(const std::byte* a, const std::byte* b, std::size_t count) {
  constexpr std::size_t kTurns = 32;  // between widenings; each adds two terms to a lane
  const hn::ScalableTag<float> f;
  const hn::RebindToUnsigned<decltype(f)> words;
  const hn::Repartition<std::uint8_t, decltype(f)> bytes;
  const Doubles d;
  const std::size_t width = hn::Lanes(bytes), size = 2 * count;
  const auto upper = hn::Set(words, 0xffff0000U);
  auto all_aa = hn::Zero(d), all_bb = all_aa, all_ab = all_aa, all_dd = all_aa;
  auto peak_d = hn::Zero(f), peak_b = peak_d;
  for (std::size_t i = 0; i < size;) {
    auto aa = hn::Zero(f), bb = aa, ab = aa, dd = aa;
    for (const std::size_t end = std::min(size, i + kTurns * width); i < end; i += width) {
      const auto *from_a = reinterpret_cast<const std::uint8_t*>(a) + i,
                 *from_b = reinterpret_cast<const std::uint8_t*>(b) + i;
      const bool full = HWY_LIKELY(i + width <= size);
      const auto xs = hn::BitCast(words, full ? hn::LoadU(bytes, from_a) : hn::LoadN(bytes, from_a, size - i));
      const auto ys = hn::BitCast(words, full ? hn::LoadU(bytes, from_b) : hn::LoadN(bytes, from_b, size - i));
      const auto x = hn::BitCast(f, hn::And(xs, upper)), x2 = hn::BitCast(f, hn::ShiftLeft<16>(xs));
      const auto y = hn::BitCast(f, hn::And(ys, upper)), y2 = hn::BitCast(f, hn::ShiftLeft<16>(ys));
      const auto gap = hn::Sub(x, y), gap2 = hn::Sub(x2, y2);
      aa = hn::MulAdd(x, x, hn::MulAdd(x2, x2, aa));
      bb = hn::MulAdd(y, y, hn::MulAdd(y2, y2, bb));
      ab = hn::MulAdd(x, y, hn::MulAdd(x2, y2, ab));
      dd = hn::MulAdd(gap, gap, hn::MulAdd(gap2, gap2, dd));
      peak_d = hn::Max(peak_d, hn::Max(hn::Abs(gap), hn::Abs(gap2)));
      peak_b = hn::Max(peak_b, hn::Max(hn::Abs(y), hn::Abs(y2)));
    }
    all_aa = add_widened(all_aa, aa);
    all_bb = add_widened(all_bb, bb);
    all_ab = add_widened(all_ab, ab);
    all_dd = add_widened(all_dd, dd);
  }
  return {hn::ReduceSum(d, all_aa), hn::ReduceSum(d, all_bb), hn::ReduceSum(d, all_ab),
          hn::ReduceSum(d, all_dd), hn::ReduceMax(f, peak_d), hn::ReduceMax(f, peak_b)};
}
#endif

}  // namespace gradparity::compare::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace gradparity::compare {

HWY_EXPORT(widen_values);
HWY_EXPORT(sum_moments);
HWY_EXPORT(sum_bf16_moments);

void widen(const std::byte* data, DType dtype, std::size_t count, double scale, bool add, double* out) {
  HWY_DYNAMIC_DISPATCH(widen_values)(data, dtype, count, scale, add, out);
}

Moments moments_of(const double* a, const double* b, std::size_t count) {
  return HWY_DYNAMIC_DISPATCH(sum_moments)(a, b, count);
}

Moments moments_of_bf16(const std::byte* a, const std::byte* b, std::size_t count) {
  return HWY_DYNAMIC_DISPATCH(sum_bf16_moments)(a, b, count);
}

}  // namespace gradparity::compare
#endif
