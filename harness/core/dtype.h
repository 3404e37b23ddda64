// Element types, their rounding, and conversion of single values.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string_view>

namespace gradparity::inline core {

enum class DType : std::uint8_t { fp64, fp32, bf16, fp16, e4m3, e5m2, i64, i32, i16, i8, u64, u32, u16, u8, boolean };

std::string_view name_of(DType type);                     // "bf16", "int64"
std::string_view safetensors_name(DType type);            // "BF16", "I64"
std::optional<DType> parse_dtype(std::string_view name);  // either spelling, or PyTorch's "bfloat16"
std::size_t size_of(DType type);
bool is_float(DType type);

// The largest relative error of rounding to nearest: 2^-8 for bf16. Zero for integers.
double unit_roundoff(DType type);

// Whether `a` keeps fewer significant bits than `b`.
inline bool narrower(DType a, DType b) { return unit_roundoff(a) > unit_roundoff(b); }

// Reads one element, which need not be aligned.
double load(const std::byte* data, DType type);

// Writes one element, rounded to nearest, ties to even.
void store(std::byte* data, DType type, double value);

// The nearest value that the floating-point `type` holds.
double round_to(DType type, double value);

}  // namespace gradparity::inline core
