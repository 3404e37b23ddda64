// The Tensor of a capture that stores sketches. Its operands must be sketched too.
#pragma once

#include "harness/compare/viewed_tensor.h"

namespace gradparity::compare {

// Throws InputError if the ranks' blocks overlap so that their sketches do not add up to a copy's.
TensorPtr sketched_tensor(ViewSource source);

}  // namespace gradparity::compare
