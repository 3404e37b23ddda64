// The Tensor of a capture that stores every value.
#pragma once

#include "harness/compare/viewed_tensor.h"

namespace gradparity::compare {

TensorPtr stored_tensor(const capture::Step& step, const std::string& key);
TensorPtr stored_tensor(capture::TensorView view);

// From and to the blocks themselves, which only the headers of compat/ expose.
Values values_of(capture::Field field);
Field field_of(const Values& values, const Shape& shape);
capture::TensorView view_of(const Tensor& tensor);

}  // namespace gradparity::compare
