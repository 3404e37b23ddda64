#include "reference/attention.h"

#include <cmath>
#include <limits>

namespace gradparity::reference {

Tensor Attention::hidden(const Tensor& queries, const Tensor& keys) const {
  const Tensor behind = queries.unsqueeze(1) - keys.unsqueeze(0);
  return window > 0 ? (behind < 0).logical_or(behind >= window) : behind < 0;
}

Tensor split_heads(const Tensor& x, Index head_dim) { return x.unflatten(-1, {-1, head_dim}).transpose(1, 2); }

Tensor Context::attention(const std::string& site, const Attention& settings, const Tensor& q, const Tensor& k,
                          const Tensor& v) {
  const Index sharing = q.size(1) / k.size(1);
  const Tensor keys = k.to(q.scalar_type()), values = v.to(q.scalar_type());
  const auto hidden = [&] {
    const auto places = q.options().dtype(at::kLong);
    return settings.hidden(at::arange(q.size(2), places), at::arange(k.size(2), places));
  };
  if (settings.dropout == 0) {
    const bool slides = settings.causal && settings.window > 0 && settings.window < k.size(2);
    return at::scaled_dot_product_attention(q, keys, values, slides ? std::optional(~hidden()) : std::nullopt, 0,
                                            settings.causal && !slides, settings.scale,
                                            /*enable_gqa=*/sharing > 1);
  }
  // The fused kernel would draw its mask from the global generator.
  Tensor scores =
      at::matmul(q, keys.repeat_interleave(sharing, 1).mT()) * settings.scale.value_or(1 / std::sqrt(q.size(-1)));
  if (settings.causal) scores = scores.masked_fill(hidden(), -std::numeric_limits<double>::infinity());
  const Cut cut{.dim = 1, .total = settings.heads};
  return at::matmul(dropout(site, scores.softmax(-1), settings.dropout, cut), values.repeat_interleave(sharing, 1));
}

Tensor attend(Context& context, const std::string& site, const Attention& attention, const Tensor& q, const Tensor& k,
              const Tensor& v) {
  const Tensor mixed = context.attention(site, attention, q.to(at::promote_types(v.scalar_type(), at::kFloat)), k, v);
  return mixed.transpose(1, 2).flatten(2).to(v.scalar_type());
}

Tensor rotate(Context& context, const Tensor& x, const Tensor& inverse_frequencies) {
  const Tensor places = context.places(x.size(2));
  const Tensor wide = widen(x);
  const Tensor angles = at::outer(places.to(wide.options()), inverse_frequencies.to(wide.scalar_type()));
  const Tensor cos = angles.cos(), sin = angles.sin();
  const Tensors halves = wide.chunk(2, -1);
  return at::cat({halves[0] * cos - halves[1] * sin, halves[1] * cos + halves[0] * sin}, -1).to(x.scalar_type());
}

}  // namespace gradparity::reference
