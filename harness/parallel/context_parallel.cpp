#include "harness/parallel/context_parallel.h"

namespace gradparity::parallel {
namespace {

// The keys or the values, once for each query head.
Tensor half_of(const Tensor& pairs, int half, const Tensor& q) {
  return pairs.chunk(2, -1)[half].to(q.scalar_type()).repeat_interleave(q.size(1) / pairs.size(1), 1);
}

}  // namespace

ContextParallel::ContextParallel(const Workspace& workspace)
    : workspace_(workspace), ranks_(workspace.collectives.size(kCp)), index_(workspace.collectives.index(kCp)) {}

Tensor ContextParallel::places_of(int index) const {
  const Tensor all = at::arange(workspace_.scenario.data.sequence, at::kLong);
  if (!cuts()) return all;
  const Tensors chunks = all.chunk(2 * Index{ranks_});
  return at::cat({chunks[index], chunks[2 * ranks_ - 1 - index]});
}

std::vector<Range> ContextParallel::spans(Range own) const {
  std::vector<Range> found;
  for (Index place : reference::numbers_in(places().slice(0, own.begin, own.end))) {
    if (found.empty() || found.back().end != place) found.push_back({place, place});
    ++found.back().end;
  }
  return found;
}

bool ContextParallel::returns_gradients() const {
  bool returns = true;
  workspace_.seams.return_key_gradients(returns);
  return returns;
}

ContextParallel::Block ContextParallel::gathered(const Tensor& pairs) const {
  const Tensor all = differentiable(
      pairs, [this](const Tensor& own) { return workspace_.collectives.all_gather(own, kCp); },
      [this](const Tensor& grad) {
        return returns_gradients() ? workspace_.collectives.reduce_scatter(grad, kCp) : grad[index_];
      });
  Tensors places;
  for (int index = 0; index < ranks_; ++index) places.push_back(places_of(index));
  return {at::cat(all.unbind(0), 2), at::cat(places)};
}

Tensor ContextParallel::shifted(const Tensor& x, int by) const {
  Tensor arrived = at::empty(x.sizes(), x.options());
  workspace_.collectives.transfer(x, (index_ + ranks_ + by) % ranks_, arrived, (index_ + ranks_ - by) % ranks_, kCp);
  return arrived;
}

Tensor ContextParallel::passed_on(const Tensor& pairs) const {
  return differentiable(
      pairs, [this](const Tensor& held) { return shifted(held, 1); },
      [this](const Tensor& grad) { return returns_gradients() ? shifted(grad, -1) : at::zeros_like(grad); });
}

Tensor ContextParallel::scores(const reference::Attention& settings, const Tensor& q, const Block& block) const {
  Tensor all = at::matmul(q, half_of(block.pairs, 0, q).mT()) * settings.scale.value_or(1 / std::sqrt(q.size(-1)));
  if (!settings.causal) return all;
  Tensor queries = places(), keys = block.places;
  workspace_.seams.mask_places(queries, keys);
  return all.masked_fill(settings.hidden(queries, keys).to(q.device()), -HUGE_VAL);
}

// The softmax is taken block by block, with sums that are rescaled whenever a larger score comes. The first block holds
// each query's own position, so the largest is finite from the start. Gathered attention has one block.
Tensor ContextParallel::attend(const reference::Attention& settings, const Tensor& q, const Tensor& k, const Tensor& v,
                               const Tensor& kept) const {
  const bool ring = workspace_.scenario.sharding.attention == scenario::Sharding::Attention::ring;
  const Tensor pairs = at::cat({k, v}, -1);
  Block block = ring ? Block{pairs, places()} : gathered(pairs);
  Tensor largest, total, mixed;
  for (int round = 0; round < (ring ? ranks_ : 1); ++round) {
    if (round > 0) block = {passed_on(block.pairs), places_of((index_ + ranks_ - round) % ranks_)};
    const Tensor own = scores(settings, q, block), peak = own.detach().amax(-1, true);
    const Tensor before = std::exchange(largest, round == 0 ? peak : at::maximum(largest, peak));
    const Tensor weights = (own - largest).exp();
    const Tensor left = kept.defined() ? weights * kept.index_select(3, block.places.to(q.device())) : weights;
    const Tensor part = at::matmul(left, half_of(block.pairs, 1, q));
    total = round == 0 ? weights.sum(-1, true) : total * (before - largest).exp() + weights.sum(-1, true);
    mixed = round == 0 ? part : mixed * (before - largest).exp() + part;
  }
  return mixed / (total * (1 - settings.dropout));
}

}  // namespace gradparity::parallel
