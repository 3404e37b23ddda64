#include "reference/attention.h"

#include <cmath>
#include <limits>

namespace gradparity::reference {

Tensor split_heads(const Tensor& x, Index head_dim) { return x.unflatten(-1, {-1, head_dim}).transpose(1, 2); }

Tensor attend(Context& context, const std::string& site, const Attention& attention, const Tensor& q, const Tensor& k,
              const Tensor& v) {
  Tensor values = widen(v), keys = k.to(values.scalar_type());
  const Tensor queries = q.to(values.scalar_type());
  const Index sharing = q.size(1) / k.size(1);
  Tensor mixed;
  if (attention.dropout == 0) {
    mixed = at::scaled_dot_product_attention(queries, keys, values, {}, 0, attention.causal, attention.scale,
                                             /*enable_gqa=*/sharing > 1);
  } else {
    // The fused kernel would draw its mask from the global generator.
    keys = keys.repeat_interleave(sharing, 1);
    values = values.repeat_interleave(sharing, 1);
    Tensor scores = at::matmul(queries, keys.mT()) * attention.scale.value_or(1 / std::sqrt(q.size(-1)));
    if (attention.causal) {
      const Tensor future = at::ones({q.size(2), k.size(2)}, q.options().dtype(at::kBool)).triu(1);
      scores = scores.masked_fill(future, -std::numeric_limits<double>::infinity());
    }
    const Cut cut{.dim = 1, .total = attention.heads};
    mixed = at::matmul(context.dropout(site, scores.softmax(-1), attention.dropout, cut), values);
  }
  return mixed.transpose(1, 2).flatten(2).to(v.scalar_type());
}

Tensor rotate(const Tensor& x, const Tensor& inverse_frequencies) {
  const Tensor wide = widen(x);
  const Tensor angles = at::outer(at::arange(x.size(2), wide.options()), inverse_frequencies.to(wide.scalar_type()));
  const Tensor cos = angles.cos(), sin = angles.sin();
  const Tensors halves = wide.chunk(2, -1);
  return at::cat({halves[0] * cos - halves[1] * sin, halves[1] * cos + halves[0] * sin}, -1).to(x.scalar_type());
}

}  // namespace gradparity::reference
