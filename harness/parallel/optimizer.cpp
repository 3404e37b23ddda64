#include "harness/parallel/optimizer.h"

#include <cmath>

#include "reference/optimizer.h"

namespace gradparity::parallel {
namespace {

// On a CPU, work goes in pieces that stay in the cache from one operation to the next.
Index piece_size(const Tensor& values) { return values.is_cpu() ? Index{1} << 15 : Index{1} << 26; }

// Short sums in the gradient's type, added up in fp64, are both quick and accurate.
Tensor sum_of_squares(const Tensor& values) {
  Tensor sum = at::zeros({}, values.options().dtype(at::kDouble));
  for (const Tensor& piece : values.split(piece_size(values))) {
    const Tensor wide = reference::widen(piece);
    sum += at::dot(wide, wide);
  }
  return sum;
}

}  // namespace

double global_norm(const Workspace& workspace, const std::deque<Shard>& shards) {
  Collectives& collectives = workspace.collectives;
  const AxisNames sharding = without(kWorld, {kDdp[0], kCp[0]});
  NormPlan plan{.axes = sharding};
  workspace.seams.norm(plan);
  const Tensor counted = at::zeros({}, workspace.options(DType::fp64)), own = counted.clone();
  for (const Shard& shard : shards) {
    if (!shard.grad.defined() || (plan.omit_experts && shard.placement.owner)) continue;
    // Of the ranks that hold the same elements, the first speaks for all.
    const AxisNames alike = without(without(sharding, shard.cut_axes()), shard.placement.owner ? kEp : AxisNames{});
    const bool first = collectives.index(without(alike, kPp)) == 0 &&
                       (collectives.index(kPp) == shard.placement.stages[0] || plan.count_tied_twice);
    const Tensor squares = sum_of_squares(shard.grad);
    own.add_(squares);
    if (first || plan.count_replicas) counted.add_(squares);
  }
  collectives.all_reduce(counted, plan.axes);
  return std::sqrt((plan.keep_local ? own : counted).item<double>());
}

Tensor ShardedOptimizer::block_moments(const Shard& shard, const UpdatePlan& plan, State& state) const {
  const reference::Parameter& parameter = *shard.placement.parameter;
  const reference::Blocks blocks = reference::blocks_of(workspace_.scenario, parameter);
  Shape along(parameter.shape.size(), 1);
  along[blocks.dim] = -1;
  const Tensor numbers =
      at::arange(parameter.shape[blocks.dim], workspace_.options(DType::i64)).div(blocks.span, "floor");
  const Tensor block = shard.cut(numbers.view(along).expand(parameter.shape)).contiguous();  // of each element

  const Tensor sums = at::zeros({blocks.count}, workspace_.options(DType::fp64));
  sums.index_add_(0, block, shard.grad.to(at::kDouble).square());
  const Tensor local = sums.clone();
  workspace_.collectives.all_reduce(sums, shard.cut_axes());
  const auto [touched, position, members] = at::_unique2(block, true, true, true);
  const Tensor means =
      plan.local_blocks ? local.index_select(0, touched) / members : sums.index_select(0, touched) / blocks.size;
  if (state.steps == 1) state.second = at::zeros({touched.numel()}, shard.weight.options());
  state.second.mul_(plan.settings.beta2).add_(means.to(state.second.scalar_type()), 1 - plan.settings.beta2);
  return state.second.index_select(0, position);
}

void ShardedOptimizer::update(Shard& shard) {
  const reference::Parameter& parameter = *shard.placement.parameter;
  UpdatePlan plan{workspace_.scenario.train.optimizer};
  plan.settings.weight_decay = reference::weight_decay_of(plan.settings, parameter);
  workspace_.seams.update(shard, plan);
  const scenario::Optimizer& settings = plan.settings;
  const Tensor weight = plan.apply ? shard.weight : shard.weight.clone();
  State& state = states_[shard.name()];
  if (!plan.keep_state) state = {};
  if (state.steps++ == 0) state.first = at::zeros_like(weight);

  if (settings.kind == scenario::Optimizer::Kind::sgd) {
    state.first.mul_(settings.momentum).add_(shard.grad);
    if (settings.weight_decay != 0) state.first.add_(weight, settings.weight_decay);
    weight.sub_(state.first, settings.lr);
    return;
  }
  const bool per_element = reference::blocks_of(workspace_.scenario, parameter).per_element;
  if (per_element && state.steps == 1) state.second = at::zeros_like(weight);
  const Tensor moments = per_element ? state.second : block_moments(shard, plan, state);
  const double unbias_first = 1 - std::pow(settings.beta1, state.steps),
               unbias_second = 1 - std::pow(settings.beta2, state.steps);
  for (Index begin = 0, size = piece_size(weight); begin < weight.numel(); begin += size) {
    const auto piece = [&](const Tensor& values) { return values.slice(0, begin, begin + size); };
    const Tensor grad = piece(shard.grad), first = piece(state.first).lerp_(grad, 1 - settings.beta1),
                 second = piece(moments);
    if (per_element) second.mul_(settings.beta2).addcmul_(grad, grad, 1 - settings.beta2);
    const Tensor divisor = second.sqrt().div_(std::sqrt(unbias_second)).add_(settings.eps);
    piece(weight).mul_(1 - settings.lr * settings.weight_decay).addcdiv_(first, divisor, -settings.lr / unbias_first);
  }
}

Index ShardedOptimizer::bytes() const {
  std::size_t total = 0;
  for (const auto& [name, state] : states_)
    total += state.first.nbytes() + (state.second.defined() ? state.second.nbytes() : 0);
  return static_cast<Index>(total);
}

Index ShardedOptimizer::adamw_bytes() const {
  std::size_t total = 0;
  for (const auto& [name, state] : states_) total += 2 * state.first.nbytes();
  return static_cast<Index>(total);
}

}  // namespace gradparity::parallel
