#include "harness/core/dtype.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>

namespace gradparity::inline core {
namespace {

struct Traits {
  std::string_view name, stored, torch;
  int bytes;
  int exponent = 0, fraction = 0;  // bits; zero for integers
};

constexpr std::array<Traits, 15> kTraits{{
    {"fp64", "F64", "float64", 8, 11, 52},
    {"fp32", "F32", "float32", 4, 8, 23},
    {"bf16", "BF16", "bfloat16", 2, 8, 7},
    {"fp16", "F16", "float16", 2, 5, 10},
    {"e4m3", "F8_E4M3", "float8_e4m3fn", 1, 4, 3},
    {"e5m2", "F8_E5M2", "float8_e5m2", 1, 5, 2},
    {"int64", "I64", "int64", 8},
    {"int32", "I32", "int32", 4},
    {"int16", "I16", "int16", 2},
    {"int8", "I8", "int8", 1},
    {"uint64", "U64", "uint64", 8},
    {"uint32", "U32", "uint32", 4},
    {"uint16", "U16", "uint16", 2},
    {"uint8", "U8", "uint8", 1},
    {"bool", "BOOL", "bool", 1},
}};
constexpr double kInfinity = std::numeric_limits<double>::infinity();
constexpr double kNan = std::numeric_limits<double>::quiet_NaN();

const Traits& traits(DType type) { return kTraits.at(static_cast<std::size_t>(type)); }
int bias_of(const Traits& t) { return (1 << (t.exponent - 1)) - 1; }

template <class T>
T read(const std::byte* data) {
  T value;
  std::memcpy(&value, data, sizeof value);
  return value;
}

template <class T>
void write(std::byte* data, T value) {
  std::memcpy(data, &value, sizeof value);
}

// e4m3 has no infinity: its top exponent holds ordinary values, and only all ones is NaN.
double decode(unsigned bits, DType type) {
  const Traits& t = traits(type);
  const unsigned top = (1U << t.exponent) - 1, ones = (1U << t.fraction) - 1;
  const unsigned fraction = bits & ones, exponent = (bits >> t.fraction) & top;
  const double sign = (bits >> (t.exponent + t.fraction)) != 0 ? -1 : 1;
  if (exponent == top && type != DType::e4m3) return fraction == 0 ? sign * kInfinity : kNan;
  if (exponent == top && fraction == ones) return kNan;
  const unsigned significand = exponent == 0 ? fraction : fraction + ones + 1;
  return sign * std::ldexp(significand, std::max<int>(exponent, 1) - bias_of(t) - t.fraction);
}

unsigned encode(double value, DType type) {
  const Traits& t = traits(type);
  const unsigned sign_bit = 1U << (t.exponent + t.fraction), nan = sign_bit - 1;
  const unsigned overflow = type == DType::e4m3 ? nan : ((1U << t.exponent) - 1) << t.fraction;
  if (std::isnan(value)) return nan;
  const unsigned sign = std::signbit(value) ? sign_bit : 0;
  if (value == 0) return sign;
  if (std::isinf(value)) return sign | overflow;
  const int exponent = std::max(std::ilogb(value), 1 - bias_of(t));
  // The significand's leading one carries into the exponent field, as does rounding up.
  const auto significand = static_cast<unsigned>(std::nearbyint(std::ldexp(std::abs(value), t.fraction - exponent)));
  const unsigned bits = (static_cast<unsigned>(exponent + bias_of(t) - 1) << t.fraction) + significand;
  return sign | std::min(bits, overflow);
}

}  // namespace

std::string_view name_of(DType type) { return traits(type).name; }
std::string_view safetensors_name(DType type) { return traits(type).stored; }
std::size_t size_of(DType type) { return traits(type).bytes; }
bool is_float(DType type) { return traits(type).exponent != 0; }
double unit_roundoff(DType type) { return is_float(type) ? std::ldexp(1.0, -traits(type).fraction - 1) : 0.0; }

std::optional<DType> parse_dtype(std::string_view name) {
  if (name.starts_with("torch.")) name.remove_prefix(6);
  for (std::size_t i = 0; i < kTraits.size(); ++i) {
    if (name == kTraits[i].name || name == kTraits[i].stored || name == kTraits[i].torch) return static_cast<DType>(i);
  }
  return std::nullopt;
}

double load(const std::byte* data, DType type) {
  switch (type) {
    case DType::fp64: return read<double>(data);
    case DType::fp32: return read<float>(data);
    case DType::bf16: return std::bit_cast<float>(std::uint32_t{read<std::uint16_t>(data)} << 16U);
    case DType::fp16: return decode(read<std::uint16_t>(data), type);
    case DType::e4m3:
    case DType::e5m2: return decode(read<std::uint8_t>(data), type);
    case DType::i64: return static_cast<double>(read<std::int64_t>(data));
    case DType::i32: return read<std::int32_t>(data);
    case DType::i16: return read<std::int16_t>(data);
    case DType::i8: return read<std::int8_t>(data);
    case DType::u64: return static_cast<double>(read<std::uint64_t>(data));
    case DType::u32: return read<std::uint32_t>(data);
    case DType::u16: return read<std::uint16_t>(data);
    case DType::u8:
    case DType::boolean: return read<std::uint8_t>(data);
  }
  return kNan;
}

void store(std::byte* data, DType type, double value) {
  if (type == DType::fp64) return write(data, value);
  if (type == DType::fp32) return write(data, static_cast<float>(value));
  static_assert(std::endian::native == std::endian::little, "safetensors files are little-endian");
  const std::int64_t bits = is_float(type) ? encode(value, type) : static_cast<std::int64_t>(value);
  std::memcpy(data, &bits, size_of(type));
}

double round_to(DType type, double value) {
  std::array<std::byte, 8> bits{};
  store(bits.data(), type, value);
  return load(bits.data(), type);
}

}  // namespace gradparity::inline core
