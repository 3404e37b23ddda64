// The experts that a step's routers choose, and those that they are made to take.
#pragma once

#include <string>

#include "harness/capture/record.h"
#include "reference/tensor.h"

namespace gradparity::reference {

// Both maps hold, for each router, [data.batch, data.sequence, top_k] on the CPU, with -1 for a token that has no
// choice.
class Routing {
 public:
  NamedTensors chosen;  // by this run, where nothing is pinned
  NamedTensors pinned;  // by the run that this one is compared with

  // The experts for `logits` [rows, positions, experts], whose rows start at `first_row` of a batch of `whole` tokens.
  Tensor choose(const std::string& router, const Tensor& logits, Index top_k, const Shape& whole, Index first_row,
                const Tensor& positions);

  // Where the pinned experts overruled this run's own, in the order of the routers.
  const std::vector<capture::Flips>& flips() const { return flips_; }

 private:
  void audit(const std::string& router, const Tensor& logits, const Tensor& own, const Tensor& taken);

  std::vector<capture::Flips> flips_;
};

// Adds the choices of another rank.
void join_choices(NamedTensors& all, const NamedTensors& more);

}  // namespace gradparity::reference
