// Matrix products of 16-bit tensors on a CPU.
#pragma once

#include "reference/tensor.h"

namespace gradparity::reference {

// x [..., in] times the transpose of weight [out, in], summed in fp32 and rounded once, as on a GPU. Most CPUs' own
// 16-bit products are ten to a hundred times slower. Autograd keeps the tensors as they are, and no widened copy.
Tensor narrow_linear(const Tensor& x, const Tensor& weight);

}  // namespace gradparity::reference
