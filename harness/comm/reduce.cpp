#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>
#include <stdexcept>
#include <type_traits>

#include "harness/comm/transport.h"

namespace gradparity::comm {
namespace {

// A codec says how an element is stored, and in which wider type its arithmetic is done.
template <class T>
struct Native {
  using Stored = T;
  static T widen(T value) { return value; }
  static T narrow(T value) { return value; }
};

// fp32 has over twice bf16's bits, so rounding through it gives what rounding once would.
struct Bf16 {
  using Stored = std::uint16_t;
  static float widen(Stored bits) { return std::bit_cast<float>(std::uint32_t{bits} << 16U); }
  static Stored narrow(float value) {
    // A NaN here came from bf16 or is the default one. Its low bits are zero, so it survives the carry.
    const auto bits = std::bit_cast<std::uint32_t>(value);
    return (bits + 0x7fffU + ((bits >> 16U) & 1U)) >> 16U;
  }
};

template <class Bits, DType kType>
struct Emulated {
  using Stored = Bits;
  static double widen(Stored bits) { return load(reinterpret_cast<const std::byte*>(&bits), kType); }
  static Stored narrow(double value) {
    Stored bits = 0;
    store(reinterpret_cast<std::byte*>(&bits), kType, value);
    return bits;
  }
};

template <class T>
T add(T a, T b) {
  if constexpr (std::is_integral_v<T>) {
    return static_cast<T>(static_cast<std::make_unsigned_t<T>>(a) + static_cast<std::make_unsigned_t<T>>(b));
  } else {
    return a + b;
  }
}

template <class T>
T divide(T sum, std::size_t ranks) {
  using Signed = std::conditional_t<std::is_signed_v<T>, std::int64_t, std::uint64_t>;
  return static_cast<T>(sum / static_cast<std::conditional_t<std::is_integral_v<T>, Signed, T>>(ranks));
}

template <class Codec>
void reduce_as(std::span<const std::byte* const> inputs, const Buffer& output, Reduce how, std::size_t ranks) {
  using Stored = typename Codec::Stored;
  // The running block stays in the first-level cache, and lets the output be any of the inputs.
  std::array<Stored, 4096 / sizeof(Stored)> block;
  for (std::size_t first = 0; first < output.count; first += block.size()) {
    const std::size_t count = std::min(block.size(), output.count - first), offset = first * sizeof(Stored);
    std::memcpy(block.data(), inputs[0] + offset, count * sizeof(Stored));
    for (const std::byte* input : inputs.subspan(1)) {
      const auto* next = reinterpret_cast<const Stored*>(input + offset);
      const auto combine = [&](auto step) {
        for (std::size_t i = 0; i < count; ++i) {
          block[i] = Codec::narrow(step(Codec::widen(block[i]), Codec::widen(next[i])));
        }
      };
      if (how == Reduce::max) {
        combine([](auto a, auto b) { return b > a || std::isnan(b) ? b : a; });
      } else if (how == Reduce::min) {
        combine([](auto a, auto b) { return b < a || std::isnan(b) ? b : a; });
      } else {
        combine([](auto a, auto b) { return add(a, b); });
      }
    }
    if (how == Reduce::avg) {
      for (std::size_t i = 0; i < count; ++i) block[i] = Codec::narrow(divide(Codec::widen(block[i]), ranks));
    }
    std::memcpy(static_cast<std::byte*>(output.data) + offset, block.data(), count * sizeof(Stored));
  }
}

// `ranks` is what a mean divides by.
void reduce_as_any(std::span<const std::byte* const> inputs, const Buffer& output, Reduce how, std::size_t ranks) {
  switch (output.dtype) {
    case DType::fp64: return reduce_as<Native<double>>(inputs, output, how, ranks);
    case DType::fp32: return reduce_as<Native<float>>(inputs, output, how, ranks);
    case DType::bf16: return reduce_as<Bf16>(inputs, output, how, ranks);
    case DType::fp16: return reduce_as<Emulated<std::uint16_t, DType::fp16>>(inputs, output, how, ranks);
    case DType::e4m3: return reduce_as<Emulated<std::uint8_t, DType::e4m3>>(inputs, output, how, ranks);
    case DType::e5m2: return reduce_as<Emulated<std::uint8_t, DType::e5m2>>(inputs, output, how, ranks);
    case DType::i64: return reduce_as<Native<std::int64_t>>(inputs, output, how, ranks);
    case DType::i32: return reduce_as<Native<std::int32_t>>(inputs, output, how, ranks);
    case DType::i16: return reduce_as<Native<std::int16_t>>(inputs, output, how, ranks);
    case DType::i8: return reduce_as<Native<std::int8_t>>(inputs, output, how, ranks);
    case DType::u64: return reduce_as<Native<std::uint64_t>>(inputs, output, how, ranks);
    case DType::u32: return reduce_as<Native<std::uint32_t>>(inputs, output, how, ranks);
    case DType::u16: return reduce_as<Native<std::uint16_t>>(inputs, output, how, ranks);
    case DType::u8: return reduce_as<Native<std::uint8_t>>(inputs, output, how, ranks);
    case DType::boolean: throw std::invalid_argument("bool cannot be reduced");
  }
}

}  // namespace

void reduce(std::span<const std::byte* const> inputs, const Buffer& output, Reduce how) {
  reduce_as_any(inputs, output, how, inputs.size());
}

void average(const Buffer& sums, std::size_t ranks) {
  reduce_as_any(std::array{static_cast<const std::byte*>(sums.data)}, sums, Reduce::avg, ranks);
}

}  // namespace gradparity::comm
