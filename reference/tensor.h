// ATen's tensors and dtypes, in the project's terms.
#pragma once

#include <ATen/ATen.h>
#include <map>
#include <string>
#include <vector>

#include "harness/core/box.h"
#include "harness/core/dtype.h"

namespace gradparity::reference {

using at::Tensor;
using Tensors = std::vector<Tensor>;
using NamedTensors = std::map<std::string, Tensor>;

// A tensor under its capture key. The quantity is `scale` times the values.
struct Record {
  std::string key;
  Tensor tensor;
  double scale = 1;
};

at::ScalarType scalar_type(DType type);
DType dtype_of(const Tensor& tensor);

// The elements of an int64 tensor.
Shape numbers_in(const Tensor& tensor);

// In fp32, or as it is if that is fp64.
inline Tensor widen(const Tensor& x) { return x.scalar_type() == at::kDouble ? x : x.to(at::kFloat); }

// x [..., in] times the transpose of weight [out, in], summed in fp32 and rounded once, as on a GPU. Most CPUs' own
// 16-bit products are ten to a hundred times slower. Autograd keeps the tensors as they are, and no widened copy.
Tensor narrow_linear(const Tensor& x, const Tensor& weight);

}  // namespace gradparity::reference
