#include "reference/optimizer.h"

#include <cmath>

#include "harness/core/error.h"

namespace gradparity::reference {
namespace {

using scenario::Grouping;
using Kind = scenario::Optimizer::Kind;

// The mean of each block: [count].
Tensor block_means(const Tensor& x, const Blocks& blocks) {
  return x.movedim(blocks.dim, 0).reshape({blocks.count, blocks.size}).mean(1);
}

// One value a block, shaped to broadcast over the parameter.
Tensor spread(const Tensor& values, const Blocks& blocks, Index dims) {
  Shape shape(dims, 1);
  shape[blocks.dim] = -1;
  return values.repeat_interleave(blocks.span).view(shape);
}

}  // namespace

Blocks blocks_of(const scenario::Scenario& scenario, const Parameter& parameter) {
  const scenario::Optimizer& settings = scenario.train.optimizer;
  Grouping by = settings.kind == Kind::adam_mini ? parameter.grouping : Grouping::adam;
  for (const scenario::Group& group : settings.groups) {
    if (covers(group.parameters, parameter.name)) by = group.by;
  }
  const Shape& shape = parameter.shape;
  if (by == Grouping::adam || shape.empty()) return {.count = elements(shape)};
  const auto refusal = [&](std::string_view problem) {
    return InputError(
        "{}: train.optimizer.groups: {} of shape {} cannot be grouped by {}, as {}; group it as \"whole\" or \"adam\"",
        scenario.where(), parameter.name, to_string(shape), name_of(by), problem);
  };
  if (by != Grouping::whole && shape.size() > 2) throw refusal("it is a convolution and not a linear layer");
  if (by == Grouping::head && parameter.head_dim == 0) throw refusal("its outputs are not attention heads");
  const int dim = parameter.output_dim;
  const Index span = by == Grouping::whole ? shape[dim] : by == Grouping::head ? parameter.head_dim : 1;
  const Index count = shape[dim] / span;
  return {.per_element = false, .dim = dim, .span = span, .count = count, .size = elements(shape) / count};
}

double weight_decay_of(const scenario::Optimizer& settings, const Parameter& parameter) {
  return settings.kind == Kind::adam_mini && parameter.shape.size() < 2 ? 0 : settings.weight_decay;
}

Tensor Optimizer::update(const Parameter& parameter, const Tensor& weight, const Tensor& grad) {
  const scenario::Optimizer& settings = scenario_.train.optimizer;
  const double decay = weight_decay_of(settings, parameter);
  State& state = states_[parameter.name];
  if (state.steps++ == 0) state.first = at::zeros_like(weight);
  if (settings.kind == Kind::sgd) {
    state.first.mul_(settings.momentum).add_(decay == 0 ? grad : grad.add(weight, decay));
    return weight.add(state.first, -settings.lr);
  }

  const Blocks blocks = blocks_of(scenario_, parameter);
  Tensor squares = blocks.per_element ? grad * grad : block_means(grad * grad, blocks);
  if (state.steps == 1) state.second = at::zeros_like(squares);
  state.first.lerp_(grad, 1 - settings.beta1);
  state.second.mul_(settings.beta2).add_(std::exchange(squares, {}), 1 - settings.beta2);
  Tensor divisor = state.second.sqrt().div_(std::sqrt(1 - std::pow(settings.beta2, state.steps))).add_(settings.eps);
  if (!blocks.per_element) divisor = spread(divisor, blocks, weight.dim());
  const double rate = settings.lr / (1 - std::pow(settings.beta1, state.steps));
  return (weight * (1 - settings.lr * decay)).addcdiv_(state.first, divisor, -rate);
}

}  // namespace gradparity::reference
