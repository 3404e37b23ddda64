// The Tensor of a capture that stores every value.
#pragma once

#include "harness/compare/viewed_tensor.h"

namespace gradparity::compare {

TensorPtr stored_tensor(const capture::Step& step, const std::string& key);
TensorPtr stored_tensor(capture::TensorView view);

}  // namespace gradparity::compare
