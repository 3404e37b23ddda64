#include "harness/parallel/gradient_buffer.h"

namespace gradparity::parallel {

GradientBuffer::GradientBuffer(const Workspace& workspace, std::vector<Slice> slices, Shape starts, AxisNames replicas)
    : workspace_(workspace),
      slices_(std::move(slices)),
      starts_(std::move(starts)),
      replicas_(std::move(replicas)),
      flat_(at::zeros({slices_.back().range.end}, workspace.options(workspace.precision.accumulate))) {
  for (const Slice& slice : slices_) shards_.insert(shards_.end(), slice.shards.begin(), slice.shards.end());
}

Strings GradientBuffer::keys_of(const std::vector<Shard*>& shards) {
  Strings keys;
  for (const Shard* shard : shards) keys.push_back(shard->gradient_key());
  return keys;
}

void GradientBuffer::clear() {
  flat_.zero_();
  for (Shard* shard : shards_) {
    shard->grad = Tensor();
    shard->used = false;
  }
}

Route GradientBuffer::route_of(const Shard& shard, Route::Over over, const AxisNames& axes) const {
  Route route{over, axes, workspace_.precision.policy(shard.name()).reduce};
  workspace_.seams.route(shard, route);
  return route;
}

void GradientBuffer::reduce(Range range, const Route& route, const std::vector<Shard*>& shards) {
  if (workspace_.collectives.size(route.axes) == 1) return;
  const Tensor values = flat_.slice(0, range.begin, range.end), wire = values.to(reference::scalar_type(route.dtype));
  workspace_.collectives.all_reduce(wire, route.axes, route.how, keys_of(shards));
  if (!wire.is_same(values)) values.copy_(wire);
}

void GradientBuffer::reduce_replicas() {
  // Neighbouring slices that go the same way share a call; as a rule that is all of them.
  std::vector<std::pair<Route, Slice>> calls;
  for (const Slice& slice : slices_) {
    const Route usual{Route::Over::replicas, replicas_, workspace_.precision.policy(slice.shards[0]->name()).reduce};
    Route route = usual;
    for (const Shard* shard : slice.shards) {
      if (route == usual) route = route_of(*shard, Route::Over::replicas, replicas_);
    }
    if (calls.empty() || calls.back().first != route) calls.push_back({route, {{slice.range.begin}}});
    Slice& joined = calls.back().second;
    joined.range.end = slice.range.end;
    joined.shards.insert(joined.shards.end(), slice.shards.begin(), slice.shards.end());
  }
  for (const auto& [route, slice] : calls) reduce(slice.range, route, slice.shards);
}

void GradientBuffer::reduce_partials() {
  for (std::size_t i = 0; i < shards_.size(); ++i) {
    Shard* shard = shards_[i];
    if (!shard->placement.partial || shard->held.size() == 0) continue;
    reduce({starts_[i], starts_[i] + shard->held.size()}, route_of(*shard, Route::Over::tp, kTp), {shard});
  }
}

void GradientBuffer::reduce_ties() {
  for (std::size_t i = 0; i < shards_.size(); ++i) {
    const std::vector<int>& stages = shards_[i]->placement.stages;
    if (stages.size() == 1 || shards_[i]->held.size() == 0) continue;
    const Route route = route_of(*shards_[i], Route::Over::stages, kPp);
    if (route.axes.empty()) continue;
    // The stages between them take no part, so this is no collective of an axis.
    const int other = stages[0] + stages[1] - workspace_.collectives.index(kPp);
    const Tensor own = of(i).to(reference::scalar_type(route.dtype)), theirs = at::empty_like(own);
    workspace_.collectives.transfer(own, other, theirs, other, kPp, {shards_[i]->gradient_key()});
    of(i).copy_(own + theirs);
  }
}

void GradientBuffer::publish(double unscale) {
  for (std::size_t i = 0; i < shards_.size(); ++i) {
    if (!shards_[i]->used) continue;
    shards_[i]->grad = of(i).to(reference::scalar_type(workspace_.precision.master));
    if (unscale != 1) shards_[i]->grad.mul_(unscale);
  }
}

}  // namespace gradparity::parallel
