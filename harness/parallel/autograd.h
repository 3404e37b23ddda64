// Operations with a backward pass of our own.
#pragma once

#include <functional>

#include "reference/context.h"

namespace gradparity::parallel {

using reference::Body;
using reference::Tensor;
using reference::Tensors;

// Runs `forward` untracked. In the backward pass `backward` gets the outputs' gradients, and gives the inputs'.
// A gradient that nothing produced is undefined.
Tensors differentiable(const Tensors& inputs, const Body& forward, const Body& backward);

// The same for one tensor.
using Map = std::function<Tensor(const Tensor&)>;
Tensor differentiable(const Tensor& input, const Map& forward, const Map& backward);

// Activation checkpointing: keeps only the inputs, and runs `body` again in the backward pass. `trains` says that it
// reads trainable weights, so that it must run then even if no input needs a gradient.
Tensors recomputed(const Tensors& inputs, const Body& body, bool trains);

}  // namespace gradparity::parallel
