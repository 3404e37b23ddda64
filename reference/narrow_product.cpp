#include <torch/csrc/autograd/custom_function.h>

#include "reference/tensor.h"

namespace gradparity::reference {
namespace {

using torch::autograd::AutogradContext;

// A weight is widened this many rows at a time, which stay in the cache.
Index rows_at_once(const Tensor& weight) { return std::max<Index>(64, (Index{1} << 17) / weight.size(1)); }

// [tokens, features], in fp32.
Tensor as_matrix(const Tensor& x) { return widen(x.unsqueeze(0).flatten(0, -2)); }

struct NarrowLinear : torch::autograd::Function<NarrowLinear> {
  static Tensor forward(AutogradContext* context, const Tensor& x, const Tensor& weight) {
    context->save_for_backward({x, weight});
    Shape shape = x.sizes().vec();
    shape.back() = weight.size(0);
    Tensor y = x.new_empty(shape);
    const Tensor wide = as_matrix(x), out = y.view({wide.size(0), weight.size(0)});
    for (Index row = 0, rows = rows_at_once(weight); row < weight.size(0); row += rows)
      out.slice(1, row, row + rows).copy_(at::mm(wide, widen(weight.slice(0, row, row + rows)).t()));
    return y;
  }

  static Tensors backward(AutogradContext* context, const Tensors& grads) {
    const Tensors saved = context->get_saved_variables();
    const Tensor &x = saved[0], &weight = saved[1];
    const Tensor wide = as_matrix(x), upstream = as_matrix(grads[0]);
    const Tensor of_x = context->needs_input_grad(0) ? at::zeros_like(wide) : Tensor();
    const Tensor of_weight = context->needs_input_grad(1) ? at::empty_like(weight) : Tensor();
    for (Index row = 0, rows = rows_at_once(weight); row < weight.size(0); row += rows) {
      const Tensor part = upstream.slice(1, row, row + rows);
      if (of_x.defined()) of_x.addmm_(part, widen(weight.slice(0, row, row + rows)));
      if (of_weight.defined()) of_weight.slice(0, row, row + rows).copy_(at::mm(part.t(), wide));
    }
    return {of_x.defined() ? of_x.to(x.scalar_type()).reshape(x.sizes()) : of_x, of_weight};
  }
};

}  // namespace

Tensor narrow_linear(const Tensor& x, const Tensor& weight) { return NarrowLinear::apply(x, weight); }

}  // namespace gradparity::reference
