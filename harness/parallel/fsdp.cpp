#include "harness/parallel/fsdp.h"

#include <torch/csrc/autograd/variable.h>

namespace gradparity::parallel {
namespace {

// Note [Freeing a weight that autograd has saved]
// The backward pass holds views of each gathered weight, so dropping our own reference would free nothing. The tensor
// stays, and its storage is emptied and filled again; all views follow. Filling goes through variable_data(), which
// has a version counter of its own, or autograd would refuse the saved views as changed.
void resize_storage(const Tensor& tensor, std::size_t bytes) {
  const c10::Storage& storage = tensor.storage();
  storage.set_data_ptr_noswap(storage.allocator()->allocate(bytes));
  storage.set_nbytes(bytes);
}

// Copies between a flattened local tensor and its slot, [ranks, width], whose last rows may be short or empty.
void transfer(const Tensor& local, const Tensor& slot, bool into_slot) {
  const Index width = slot.size(1), rows = width == 0 ? 0 : local.numel() / width, rest = local.numel() - rows * width;
  const auto copy = [&](const Tensor& own, const Tensor& wire) { into_slot ? wire.copy_(own) : own.copy_(wire); };
  copy(local.narrow(0, 0, rows * width).view({rows, width}), slot.narrow(0, 0, rows));
  if (rest > 0) copy(local.narrow(0, rows * width, rest), slot[rows].narrow(0, 0, rest));
  if (!into_slot || rows == slot.size(0)) return;
  slot[rows].slice(0, rest).zero_();
  slot.slice(0, rows + 1).zero_();
}

}  // namespace

FlatGroup::FlatGroup(const Workspace& workspace, std::vector<Shard*> shards)
    : workspace_(workspace),
      shards_(std::move(shards)),
      flat_(workspace.scenario.sharding.fsdp == scenario::Sharding::Fsdp::flat) {
  const Index ranks = workspace.collectives.size(axes()), index = workspace.collectives.index(axes());
  Index total = 0;
  for (Shard* shard : shards_) {
    const Index size = elements(shard->local_shape), rows = shard->local_shape.empty() ? 1 : shard->local_shape[0];
    // Flat slots have the size of the largest tp rank's part, so that a replicated weight is cut alike on all of them.
    const Index width = flat_ ? elements(shard->placement.local_shape(workspace.collectives.size(kTp), 0))
                              : chunk(rows, ranks, 0).size() * (size / rows);
    slots_.push_back({total, total + width});
    total += width;
  }
  const Index length = flat_ ? chunk(total, ranks, 0).size() : total;
  weights_ = at::zeros({length}, workspace.options(workspace.precision.master));

  Shape starts;
  std::vector<GradientBuffer::Slice> slices;
  for (std::size_t i = 0; i < shards_.size(); ++i) {
    Shard& shard = *shards_[i];
    const Index size = elements(shard.local_shape), own = flat_ ? length : slots_[i].size();
    const Index first = index * own - (flat_ ? slots_[i].begin : 0);
    shard.held = {std::clamp<Index>(first, 0, size), std::clamp<Index>(first + own, 0, size)};
    starts.push_back(flat_ ? std::clamp<Index>(-first, 0, length) : slots_[i].begin);
    shard.weight = weights_.narrow(0, starts.back(), shard.held.size());
    shard.in_use = at::empty(shard.local_shape, workspace.options(workspace.precision.policy(shard.name()).compute));
    shard.in_use.requires_grad_(shard.trainable());
    resize_storage(shard.in_use, 0);
    if (!flat_) slices.push_back({slots_[i], {&shard}});
  }
  if (flat_) slices.push_back({{0, length}, shards_});
  if (shards_[0]->trainable())
    gradients_.emplace(workspace, std::move(slices), std::move(starts), shards_[0]->placement.replica_axes);
}

Tensor FlatGroup::slot(const Tensor& all, std::size_t i) const {
  return (flat_ ? all.view({1, -1}) : all).slice(1, slots_[i].begin, slots_[i].end);
}

void FlatGroup::gather() {
  const at::NoGradGuard untracked;
  Strings keys;
  for (const Shard* shard : shards_) keys.push_back("param/" + shard->name());
  const Tensor all = workspace_.collectives.all_gather(weights_.to(shards_[0]->in_use.scalar_type()), axes(), keys);
  for (std::size_t i = 0; i < shards_.size(); ++i) {
    const Tensor& weight = shards_[i]->in_use;
    resize_storage(weight, weight.numel() * weight.element_size());
    transfer(weight.variable_data().view(-1), slot(all, i), false);
  }
}

void FlatGroup::free() {
  for (const Shard* shard : shards_) resize_storage(shard->in_use, 0);
}

void FlatGroup::drop_gradients() {
  for (Shard* shard : shards_) shard->in_use.mutable_grad() = Tensor();
}

void FlatGroup::reduce(bool sync) {
  if (!gradients_) return;
  const at::NoGradGuard untracked;
  Route route{Route::Over::shards, axes(), workspace_.precision.policy(shards_[0]->name()).reduce};
  for (const Shard* shard : shards_) workspace_.seams.route(*shard, route);
  const Tensor all =
      at::empty({workspace_.collectives.size(axes()), weights_.numel()}, workspace_.options(route.dtype));
  if (flat_) all.view(-1).slice(0, slots_.back().end).zero_();
  for (std::size_t i = 0; i < shards_.size(); ++i) {
    const Tensor grad = std::exchange(shards_[i]->in_use.mutable_grad(), Tensor());
    shards_[i]->used = shards_[i]->used || grad.defined();
    transfer(grad.defined() ? grad.reshape(-1) : all.new_empty({0}), slot(all, i), true);
  }
  gradients_->flat().add_(workspace_.collectives.reduce_scatter(all, axes(), GradientBuffer::keys_of(shards_)));
  if (sync) gradients_->reduce_replicas();
}

void Fsdp::Unit::gather() {
  if (std::exchange(gathered, true)) return;
  for (FlatGroup& group : groups) group.gather();
}

void Fsdp::Unit::free() {
  if (!std::exchange(gathered, false)) return;
  for (FlatGroup& group : groups) group.free();
}

void Fsdp::Unit::reduce(bool sync) {
  free();
  if (std::exchange(reduced, true)) return;
  for (FlatGroup& group : groups) group.reduce(sync);
}

Fsdp::Fsdp(const Workspace& workspace, const std::vector<Shard*>& shards) : workspace_(workspace) {
  // A weight that is tied across stages has a group of its own, so that both ends cut it alike.
  std::map<std::tuple<std::string, bool, DType, DType, bool, bool>, std::vector<Shard*>> alike;
  for (Shard* shard : shards) {
    const scenario::Policy policy = workspace.precision.policy(shard->name());
    const Placement& place = shard->placement;
    alike[{place.unit, shard->trainable(), policy.compute, policy.reduce, place.owner.has_value(),
           place.stages.size() > 1}]
        .push_back(shard);
  }
  for (auto& [kind, members] : alike) units_[std::get<0>(kind)].groups.emplace_back(workspace, std::move(members));
}

std::vector<GradientBuffer*> Fsdp::buffers() {
  std::vector<GradientBuffer*> all;
  for (auto& [name, unit] : units_) {
    for (FlatGroup& group : unit.groups) {
      if (group.gradients() != nullptr) all.push_back(group.gradients());
    }
  }
  return all;
}

void Fsdp::begin_pass(bool sync) {
  sync_ = sync;
  for (auto& [name, unit] : units_) unit.reduced = false;
  if (const auto root = units_.find(""); root != units_.end()) root->second.gather();
}

Tensors Fsdp::run(const std::string& module, const Tensors& inputs, const Body& body) {
  const auto found = units_.find(module);
  if (found == units_.end()) return body(inputs);
  Unit* unit = &found->second;
  unit->gather();

  // Autograd takes later operations first, so this one's turn comes when everything inside the unit is done.
  Tensors entering = inputs, tracked;
  std::ranges::copy_if(inputs, std::back_inserter(tracked), [](const Tensor& input) { return input.requires_grad(); });
  if (!tracked.empty() && at::GradMode::is_enabled()) {
    const Tensors marked = differentiable(tracked, std::identity{}, [this, unit](const Tensors& grads) {
      unit->reduce(sync_);
      return grads;
    });
    auto next = marked.begin();
    for (Tensor& input : entering) input = input.requires_grad() ? *next++ : input;
  }
  Tensors outputs = body(entering);
  for (const Tensor& output : outputs) {
    if (output.requires_grad() && at::GradMode::is_enabled())
      output.register_hook([unit](const Tensor&) { unit->gather(); });
  }
  // A recomputation's backward pass follows at once.
  const bool recomputing = workspace_.collectives.phase == "backward" && at::GradMode::is_enabled();
  if (workspace_.scenario.sharding.reshard_after_forward && !recomputing) unit->free();
  return outputs;
}

// Nothing marks the end of a unit whose inputs need no gradient, and so the end of the pass must.
void Fsdp::end_pass() {
  for (auto& [name, unit] : units_) {
    bool reduce = true;
    if (!name.empty() && !unit.reduced) workspace_.seams.reduce_late_unit(name, reduce);
    unit.reduced = unit.reduced || !reduce;
    unit.reduce(sync_);
    for (FlatGroup& group : unit.groups) group.drop_gradients();
  }
}

}  // namespace gradparity::parallel
