#include "harness/parallel/tensor_parallel.h"

#include "reference/model.h"

namespace gradparity::parallel {
namespace {

// Collectives need equal parts, so a short one gets zeros at its end.
Tensor padded(const Tensor& x, Index positions) {
  if (x.size(1) == positions) return x;
  Shape missing = x.sizes().vec();
  missing[1] = positions - x.size(1);
  return at::cat({x, x.new_zeros(missing)}, 1);
}

}  // namespace

Range TensorParallel::part_of(Index total) const {
  return balanced(total, workspace_.collectives.size(kTp), workspace_.collectives.index(kTp));
}

Range TensorParallel::positions() const { return sp_ ? part_of(sequence()) : Range{0, sequence()}; }

bool TensorParallel::sums(const std::string& module, TpSum which) const {
  bool made = true;
  workspace_.seams.tp_sum(module, which, made);
  return made;
}

Tensor TensorParallel::all_reduce(const Tensor& x, bool really) const {
  Tensor sum = x.clone(at::MemoryFormat::Contiguous);
  if (really) workspace_.collectives.all_reduce(sum, kTp);
  return sum;
}

Tensor TensorParallel::gather_positions(const Tensor& x) const {
  const Index tp = workspace_.collectives.size(kTp), sequence = this->sequence();
  const Tensor all = workspace_.collectives.all_gather(padded(x, balanced(sequence, tp, 0).size()), kTp);
  Tensors parts;
  for (Index i = 0; i < tp; ++i) parts.push_back(all[i].narrow(1, 0, balanced(sequence, tp, i).size()));
  return at::cat(parts, 1);
}

Tensor TensorParallel::scatter_positions(const Tensor& x, bool summed) const {
  if (!summed) return x.slice(1, positions().begin, positions().end).clone();
  const Index tp = workspace_.collectives.size(kTp), sequence = x.size(1);
  Tensors parts;
  for (Index i = 0; i < tp; ++i) {
    const Range range = balanced(sequence, tp, i);
    parts.push_back(padded(x.slice(1, range.begin, range.end), balanced(sequence, tp, 0).size()));
  }
  return workspace_.collectives.reduce_scatter(at::stack(parts), kTp).narrow(1, 0, positions().size()).clone();
}

Tensor TensorParallel::enter(const std::string& module, const Tensor& x) const {
  const bool summed = sums(module, TpSum::input_gradient);
  return differentiable(
      x, [this](const Tensor& input) { return sp_ ? gather_positions(input) : input; },
      [this, summed](const Tensor& grad) { return sp_ ? scatter_positions(grad, summed) : all_reduce(grad, summed); });
}

Tensor TensorParallel::leave(const std::string& module, const Tensor& partial) const {
  const bool summed = sums(module, TpSum::output);
  return differentiable(
      partial,
      [this, summed](const Tensor& input) {
        return sp_ ? scatter_positions(input, summed) : all_reduce(input, summed);
      },
      [this](const Tensor& grad) { return sp_ ? gather_positions(grad) : grad; });
}

Tensor TensorParallel::leave_whole(const Tensor& x) const {
  const int tp = workspace_.collectives.size(kTp);
  return differentiable(x, Map(std::identity{}), [tp](const Tensor& grad) { return grad / tp; });
}

Tensor TensorParallel::look_up(const std::string& module, const Tensor& weight, Index vocab, const Tensor& ids) const {
  const Range own = part_of(vocab);
  const Tensor foreign = ids.lt(own.begin).logical_or(ids.ge(own.end));
  return leave(module,
               at::embedding(weight, (ids - own.begin).masked_fill(foreign, 0)).masked_fill(foreign.unsqueeze(-1), 0));
}

Tensor TensorParallel::cross_entropy(const Tensor& logits, Index vocab, const Tensor& labels) const {
  const Range own = part_of(vocab);
  const double smoothing = workspace_.scenario.train.label_smoothing;
  // log sum exp over all tokens = shift + log sum over ranks of exp(own - shift), for any shift that they share.
  const Tensor own_normaliser = at::logsumexp(logits, 1), shift = own_normaliser.detach().clone();
  workspace_.collectives.all_reduce(shift, kTp, Reduce::max);
  const Tensor foreign = labels.lt(own.begin).logical_or(labels.ge(own.end));
  Tensor expected =
      logits.gather(1, (labels - own.begin).masked_fill(foreign, 0).unsqueeze(1)).squeeze(1).masked_fill(foreign, 0);
  if (smoothing > 0) expected = expected * (1 - smoothing) + logits.sum(1) * (smoothing / static_cast<double>(vocab));

  // Every rank goes on with the same loss, so the gradient of each sum is already whole.
  const Tensor sums = differentiable(
      at::stack({(own_normaliser - shift).exp(), expected}),
      [this](const Tensor& own_sums) { return all_reduce(own_sums, true); }, Map(std::identity{}));
  return (shift + sums[0].log() - sums[1]).masked_fill(labels.eq(reference::kIgnoredLabel), 0).sum();
}

}  // namespace gradparity::parallel
