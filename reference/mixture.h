// A mixture of experts, as in Mixtral, and the auxiliary loss that spreads the tokens over them.
#pragma once

#include "reference/context.h"

namespace gradparity::reference {

// By default as in Mixtral.
struct Mixture {
  std::string router = "router";
  bool normalised = true;  // the chosen experts' weights add up to 1
};

// Call inside the module `name`, which holds the linear that routes. Returns the weighted outputs of each token's
// `top_k` experts, and the tally [rows, 2, experts]: each row's sum of the router's probabilities, and how many of its
// tokens chose each expert. Tallies add up over layers.
Tensors mix(Context& context, const std::string& name, const Tensor& x, Index top_k, const Expert& expert,
            const Mixture& mixture);

// Mixtral's load-balancing loss over these layers, of each row by itself so that no layout changes it. The rows' losses
// are summed, each times its number of positions.
Tensor balancing_loss(Context& context, const Tensor& tally, Index layers, Index sequence);

}  // namespace gradparity::reference
