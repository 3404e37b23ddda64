// Expert parallelism. Each ep rank holds a run of consecutive experts. Tokens go to their experts' ranks by an uneven
// all-to-all and come back by another, and the backward pass of each is the other.
#pragma once

#include "harness/parallel/autograd.h"
#include "harness/parallel/seams.h"

namespace gradparity::parallel {

// As Context::run_experts. `trains` says that some expert of the mixture, on whichever rank, needs a gradient.
Tensor dispatch_and_combine(Collectives& collectives, const Tensor& tokens, const Tensor& counts,
                            const reference::Expert& expert, bool trains);

}  // namespace gradparity::parallel
