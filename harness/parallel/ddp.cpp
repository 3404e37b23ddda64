#include "harness/parallel/ddp.h"

#include <algorithm>
#include <torch/csrc/autograd/variable.h>

namespace gradparity::parallel {

Ddp::Ddp(const Workspace& workspace, const std::vector<Shard*>& shards, bool overlap)
    : workspace_(workspace), shards_(shards), overlap_(overlap) {
  std::vector<GradientBuffer::Slice> slices;
  Shape starts;
  Index length = 0, bytes = 0;
  const auto close = [&] {
    if (!slices.empty())
      buckets_.emplace_back(workspace, std::exchange(slices, {}), std::exchange(starts, {}),
                            shards[0]->placement.replica_axes);
    length = bytes = 0;
  };
  for (Shard* shard : shards)
    shard->weight = at::empty({shard->held.size()}, workspace.options(workspace.precision.master));

  // Gradients come roughly in the reverse order of use. One that never comes would hold up the buckets behind it.
  std::vector<Shard*> order(shards.rbegin(), shards.rend());
  std::erase_if(order, [](const Shard* shard) { return !shard->trainable(); });
  std::ranges::stable_partition(order, [](const Shard* shard) { return !shard->placement.parameter->module.empty(); });
  const int tp = workspace.collectives.size(kTp);
  for (Shard* shard : order) {
    starts.push_back(length);
    slices.push_back({{length, length + shard->held.size()}, {shard}});
    length += shard->held.size();
    // Counted on the first tp rank, so that all fill their buckets alike.
    bytes += elements(shard->placement.local_shape(tp, 0)) * size_of(workspace.precision.accumulate);
    if (bytes >= workspace.scenario.sharding.bucket_bytes) close();
  }
  close();
}

void Ddp::begin_step() {
  for (Shard* shard : shards_) {
    const DType compute = workspace_.precision.policy(shard->name()).compute;
    shard->in_use = shard->weight.view(shard->local_shape).to(reference::scalar_type(compute)).detach();
  }
  for (std::size_t b = 0; b < buckets_.size(); ++b) {
    for (std::size_t i = 0; i < buckets_[b].shards().size(); ++i) {
      buckets_[b].shards()[i]->in_use.requires_grad_().register_hook(
          [this, b, i](const Tensor& grad) { arrive(b, i, grad); });
    }
  }
}

void Ddp::end_step() {
  for (Shard* shard : shards_) shard->in_use = Tensor();
}

void Ddp::begin_pass(bool sync) {
  sync_ = sync;
  next_ = 0;
  latest_ = nullptr;
  awaited_.clear();
  for (const GradientBuffer& bucket : buckets_) awaited_.push_back(bucket.shards().size());
}

void Ddp::arrive(std::size_t bucket, std::size_t position, const Tensor& grad) {
  if (!grad.defined()) return;
  Shard& shard = *buckets_[bucket].shards()[position];
  buckets_[bucket].of(position).view(shard.local_shape).add_(grad);
  shard.used = true;
  // Autograd keeps a gradient once this hook returns, so each is dropped when the next arrives.
  if (Shard* before = std::exchange(latest_, &shard)) before->in_use.mutable_grad() = Tensor();
  // A tied weight can arrive in parts, when one of its uses is recomputed.
  if (!overlap_ || shard.placement.parameter->shared) return;
  --awaited_[bucket];
  reduce_full_buckets();
}

void Ddp::reduce_full_buckets() {
  for (; sync_ && next_ < buckets_.size() && awaited_[next_] == 0; ++next_) buckets_[next_].reduce_replicas();
}

void Ddp::end_pass() {
  std::ranges::fill(awaited_, 0);
  reduce_full_buckets();
  for (Shard* shard : shards_) shard->in_use.mutable_grad() = Tensor();
}

}  // namespace gradparity::parallel
