// Attention over however many heads the tensors hold. It computes in fp32 or fp64, as fused kernels do.
#pragma once

#include <optional>
#include <string>

#include "reference/context.h"

namespace gradparity::reference {

struct Attention {
  Index heads = 0;  // query heads on one device, for the dropout mask
  bool causal = true;
  double dropout = 0;
  std::optional<double> scale;  // by default 1 / sqrt(head_dim)
  Index window = 0;             // under a causal mask, a query sees this many positions, its own among them; 0 for all

  // [queries, keys], from the places of both: true where the causal mask hides the key.
  Tensor hidden(const Tensor& queries, const Tensor& keys) const;
};

// [rows, sequence, heads * head_dim] -> [rows, heads, sequence, head_dim]
Tensor split_heads(const Tensor& x, Index head_dim);

// Takes split heads, where several query heads may share a key and value head.
// Returns [rows, sequence, heads * head_dim] in v's dtype.
Tensor attend(Context& context, const std::string& site, const Attention& attention, const Tensor& q, const Tensor& k,
              const Tensor& v);

// Rotary position embedding of split heads, at the positions that this rank has. It pairs the two halves of each head.
Tensor rotate(Context& context, const Tensor& x, const Tensor& inverse_frequencies);

}  // namespace gradparity::reference
