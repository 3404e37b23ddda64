// The Tensor of a capture that stores every value. Each refers to its step, which must outlive it.
#pragma once

#include "harness/capture/view.h"
#include "harness/compare/tensor.h"

namespace gradparity::compare {

TensorPtr stored_tensor(const capture::Step& step, const std::string& key);
TensorPtr stored_tensor(capture::TensorView view);

// The key as `step` has it, or null unless all of it is there in that shape. `step` may be null.
TensorPtr whole_tensor(const capture::Step* step, const std::string& key, const Shape& shape);

// From and to the blocks themselves, which only the headers of compat/ expose.
Values values_of(capture::Field field);
Field field_of(const Values& values, const Shape& shape);
capture::TensorView view_of(const Tensor& tensor);

}  // namespace gradparity::compare
