#include "reference/tensor.h"

#include <algorithm>
#include <array>

namespace gradparity::reference {
namespace {

using Pair = std::pair<DType, at::ScalarType>;

constexpr std::array kTypes{Pair{DType::fp64, at::kDouble},        Pair{DType::fp32, at::kFloat},
                            Pair{DType::bf16, at::kBFloat16},      Pair{DType::fp16, at::kHalf},
                            Pair{DType::e4m3, at::kFloat8_e4m3fn}, Pair{DType::e5m2, at::kFloat8_e5m2},
                            Pair{DType::i64, at::kLong},           Pair{DType::i32, at::kInt},
                            Pair{DType::i16, at::kShort},          Pair{DType::i8, at::kChar},
                            Pair{DType::u64, at::kUInt64},         Pair{DType::u32, at::kUInt32},
                            Pair{DType::u16, at::kUInt16},         Pair{DType::u8, at::kByte},
                            Pair{DType::boolean, at::kBool}};

}  // namespace

at::ScalarType scalar_type(DType type) { return std::ranges::find(kTypes, type, &Pair::first)->second; }

DType dtype_of(const Tensor& tensor) {
  const auto found = std::ranges::find(kTypes, tensor.scalar_type(), &Pair::second);
  TORCH_CHECK(found != kTypes.end(), "captures cannot hold ", tensor.scalar_type());
  return found->first;
}

Shape numbers_in(const Tensor& tensor) {
  const Tensor numbers = tensor.cpu().contiguous();
  return {numbers.const_data_ptr<Index>(), numbers.const_data_ptr<Index>() + numbers.numel()};
}

}  // namespace gradparity::reference
