#include "harness/parallel/rank.h"

#include <c10/core/AutogradState.h>
#include <torch/csrc/autograd/autograd.h>

namespace gradparity::parallel {
namespace {

template <class Value>
Value through(const Seam<Value&>& seam, Value value) {
  seam(value);
  return value;
}

RunSetup with_precision(RunSetup job, const Seams& seams) {
  seams.precision(job.precision);
  return job;
}

}  // namespace

Rank::Rank(RunSetup job, comm::Communicator& communicator, const Seams& seams)
    : job_(with_precision(std::move(job), seams)),
      seams_(seams),
      collectives_(communicator),
      blueprint_(through(seams.blueprint, job_.model.blueprint())),
      workspace_{collectives_, seams, job_.scenario, job_.precision, job_.device},
      shards_(make_shards()),
      ddp_(workspace_, kept_by(Wrapper::ddp), true),
      apart_(workspace_, kept_by(Wrapper::apart), false),
      experts_(workspace_, whole_experts(), false),
      fsdp_(workspace_, kept_by(Wrapper::fsdp)),
      context_(workspace_, blueprint_, job_.layout, shards_, buffers_, fsdp_),
      optimizer_(workspace_),
      loss_scale_(job_.precision.loss_scale > 0 ? job_.precision.loss_scale : 1) {
  context_.watcher().enabled = job_.activations;
  // One whole parameter at a time, so that a rank never holds the model.
  for (Shard& shard : shards_) shard.weight.copy_(shard.cut(initial(shard.name())));
  for (const reference::Buffer& buffer : blueprint_.buffers)
    buffers_[buffer.name] = initial(buffer.name).to(job_.device);
}

std::deque<Shard> Rank::make_shards() const {
  std::deque<Shard> shards;
  for (Placement& placement : place_parameters(blueprint_, job_.layout, job_.scenario.sharding)) {
    if (placement.is_held(collectives_.index(kPp), collectives_.index(kEp)))
      shards.emplace_back(std::move(placement), collectives_);
  }
  return shards;
}

std::vector<Shard*> Rank::kept_by(Wrapper wrapper) {
  std::vector<Shard*> kept;
  for (Shard& shard : shards_) {
    if (shard.placement.wrapper == wrapper && (wrapper == Wrapper::fsdp || !shard.placement.owner))
      kept.push_back(&shard);
  }
  return kept;
}

// They have other replicas than the rest, and ep ranks may train different ones, so they wait for the end of a pass.
std::vector<Shard*> Rank::whole_experts() {
  std::vector<Shard*> kept;
  for (Shard& shard : shards_) {
    if (shard.placement.wrapper != Wrapper::fsdp && shard.placement.owner) kept.push_back(&shard);
  }
  return kept;
}

Tensor Rank::initial(const std::string& name) const {
  const bool added = blueprint_.find(name) != nullptr && job_.model.blueprint().find(name) == nullptr;
  Tensor whole = added ? Tensor() : job_.model.initial(name);
  seams_.initial(name, whole);
  return whole;
}

void Rank::load_weights(const reference::NamedTensors& weights) {
  for (Shard& shard : shards_) {
    if (const auto found = weights.find(shard.name()); found != weights.end())
      shard.weight.copy_(shard.cut(found->second));
  }
}

std::vector<GradientBuffer*> Rank::gradient_buffers() {
  std::vector<GradientBuffer*> all = fsdp_.buffers();
  for (Ddp* wrapper : wrappers()) {
    for (GradientBuffer& bucket : wrapper->buffers()) all.push_back(&bucket);
  }
  return all;
}

void Rank::show(Observer& observer, const std::string& kind, Tensor Shard::* values) const {
  for (const Shard& shard : shards_) {
    if ((shard.*values).defined()) observer.on_shard(kind, shard, shard.*values);
  }
}

// The data ranks share out each of the reference's microbatches, so that float8's amax spans the same rows.
std::vector<Range> Rank::own_rows() const {
  std::vector<Range> rows;
  for (int index = 0; index < job_.scenario.train.accumulation; ++index) {
    const Range all = balanced(job_.scenario.data.batch, job_.scenario.train.accumulation, index);
    const Range own = balanced(all.size(), collectives_.size(kData), collectives_.index(kData));
    rows.push_back({all.begin + own.begin, all.begin + own.end});
  }
  return through(seams_.rows, rows);
}

// Returns the hooks, for their removal.
std::vector<std::pair<Tensor, unsigned>> Rank::watch_contributions(Observer& observer) {
  std::vector<std::pair<Tensor, unsigned>> hooks;
  for (const Shard& shard : shards_) {
    if (!shard.in_use.requires_grad()) continue;
    hooks.emplace_back(shard.in_use, shard.in_use.register_hook([this, &shard, &observer](const Tensor& grad) {
      // DDP takes each gradient as it comes; FSDP takes what autograd has added up.
      const bool added = shard.placement.wrapper == Wrapper::fsdp && shard.in_use.grad().defined();
      if (grad.defined()) observer.on_contribution(shard, {grad, collectives_.microbatch, 1 / loss_scale_, added});
    }));
  }
  return hooks;
}

void Rank::show_positions(Observer& observer, const reference::Record& record, Range own) const {
  const Index sequence = job_.scenario.data.sequence;
  if (!context_.cp().cuts()) return observer.on_activation(record, own, sequence);
  Index taken = 0;
  for (const Range& span : context_.cp().spans(own)) {
    const Tensor part = record.tensor.narrow(1, std::exchange(taken, taken + span.size()), span.size());
    observer.on_activation({record.key, part, record.scale}, span, sequence);
  }
}

std::vector<Rank::Part> Rank::load_batch(int number, Observer& observer) {
  const reference::Batch batch = through(seams_.batch, job_.model.batch(number));
  reference::Batch own = batch;
  for (auto& [name, input] : own) input = context_.cp().cut(input);
  const std::vector<Range> rows = own_rows();
  std::vector<Part> parts;
  parts.reserve(rows.size());
  for (const Range& range : rows) {
    parts.push_back({reference::select_rows(batch, range, job_.device), range.begin, range.size(),
                     job_.model.terms(reference::select_rows(own, range))});
  }
  for (const auto& [name, input] : own) {
    Tensors slices;
    for (const Range& range : rows) slices.push_back(input.slice(0, range.begin, range.end));
    const reference::Record record{"input/" + name, at::cat(slices)};
    context_.cp().cuts() ? show_positions(observer, record, {0, input.size(1)}) : observer.on_whole(record);
  }
  return parts;
}

// Note [Gradient scaling]
// Each microbatch's summed loss is divided by the terms of the whole step, and every reduction is a plain sum. No mesh
// size enters anywhere.
void Rank::run_passes(int number, Observer& observer) {
  const std::vector<Part> parts = load_batch(number, observer);
  show(observer, "param", &Shard::weight);
  for (const auto& [name, buffer] : buffers_) observer.on_whole({"buffer/" + name, buffer});
  Pipeline::Passes passes;
  Shape terms;
  for (const Part& part : parts) {
    passes.rows.push_back(part.rows);
    terms.push_back(part.terms);
  }
  const Tensor tokens = at::tensor(terms, at::kLong), all_terms = tokens.sum().to(job_.device);
  collectives_.all_reduce(all_terms, kTokens);

  const at::AutoGradMode tracking(true);
  Tensors sums, losses, roots(parts.size());
  std::vector<double> weights;
  // Other microbatches' passes may come between the two of one, so each pass sets the rank up anew.
  const auto begin = [&](int index) {
    bool sync = index + 1 == std::ssize(parts);
    seams_.sync(index, sync);
    for (Ddp* wrapper : wrappers()) wrapper->begin_pass(sync);
    fsdp_.begin_pass(sync);
    context_.begin({.step = number, .index = index, .first_row = parts[index].first_row});
  };
  passes.forward = [&](int index) {
    begin(index);
    const Tensor sum = job_.model.forward(context_, parts[index].batch) * job_.scenario.train.loss_weight;
    const Weighting weighting = through(seams_.weighting, {terms[index], 1 / all_terms.item<double>(), loss_scale_});
    sums.push_back(sum.detach());
    weights.push_back(weighting.loss);
    losses.push_back(sum.detach() * weighting.loss);
    roots[index] = sum * (weighting.loss * weighting.backward);
  };
  passes.backward = [&](int index, const Tensors& outputs, const Tensors& seeds) {
    begin(index);
    if (const Tensor loss = std::exchange(roots[index], {}); loss.requires_grad()) torch::autograd::backward({loss});
    if (!outputs.empty()) torch::autograd::backward(outputs, seeds);
    fsdp_.end_pass();
    ddp_.end_pass();
    collectives_.phase = "sync";
    apart_.end_pass();
    experts_.end_pass();
    if (index + 1 < std::ssize(parts)) seams_.between_microbatches(*this);
  };
  context_.stage().schedule(passes);
  collectives_.phase = "sync";

  for (const reference::Record& record : context_.watcher().take_activations())
    show_positions(observer, record, context_.positions());
  observer.on_routing(std::exchange(context_.routing().chosen, {}));
  if (context_.stage().is_last()) {
    observer.on_term({"tokens", tokens.sum()});
    observer.on_term({"loss", at::stack(losses).sum()});
    observer.on_whole({"microbatch_tokens", tokens});
    observer.on_term_weights(weights);
    // A cp rank's positions may all be padding.
    observer.on_whole({"microbatch_loss", at::stack(sums) / tokens.clamp_min(1).to(job_.device)});
  }
  for (const reference::Record& record : context_.watcher().take_gradients())
    show_positions(observer, {record.key, record.tensor, 1 / loss_scale_}, context_.positions());
}

void Rank::finish_gradients() {
  const std::vector<GradientBuffer*> buffers = gradient_buffers();
  for (GradientBuffer* buffer : buffers) buffer->reduce_partials();
  for (GradientBuffer* buffer : buffers) buffer->reduce_ties();
  // A parameter that any rank used has a gradient on all; one that none used has none, and is not decayed.
  const auto place = [&](const Shard& shard) { return shard.placement.parameter - blueprint_.parameters().data(); };
  Shape flags(blueprint_.parameters().size());
  for (const Shard& shard : shards_) flags[place(shard)] = shard.used ? 1 : 0;
  const Tensor used = at::tensor(flags, workspace_.options(DType::i64));
  collectives_.all_reduce(used, without(kWorld, kTp), Reduce::max);
  flags = reference::numbers_in(used);
  for (Shard& shard : shards_) shard.used = flags[place(shard)] != 0;

  seams_.after_reduction(*this);
  const double unscale = through(seams_.unscale, 1 / loss_scale_);
  for (GradientBuffer* buffer : buffers) buffer->publish(unscale);
  seams_.after_backward(*this);
}

bool Rank::overflowed() {
  const Tensor found = at::zeros({}, workspace_.options(DType::i64));
  for (const Shard& shard : shards_) {
    if (shard.grad.defined()) found.add_(shard.grad.isfinite().logical_not().any());
  }
  collectives_.all_reduce(found, through(seams_.overflow_axes, kWorld), Reduce::max);
  return found.item<Index>() > 0;
}

void Rank::clip(Observer& observer) {
  const double max_norm = job_.scenario.train.max_norm;
  const double norm = round_to(job_.precision.master, global_norm(workspace_, shards_));
  observer.on_whole({"grad_norm", at::scalar_tensor(norm, reference::scalar_type(job_.precision.master))});
  const double coefficient =
      through(seams_.clip_coefficient, max_norm > 0 ? std::min(1.0, max_norm / (norm + 1e-6)) : 1);
  for (const Shard& shard : shards_) {
    if (shard.grad.defined() && coefficient != 1) shard.grad.mul_(coefficient);
  }
  show(observer, "clipped", &Shard::grad);
}

bool Rank::step(int number, Observer& observer) {
  const at::NoGradGuard untracked;
  // On a GPU, autograd would run all ranks' backward passes on one thread, where the first collective blocks the rest.
  c10::AutogradState::get_tls_state().set_multithreading_enabled(false);
  collectives_.phase = "forward";
  collectives_.microbatch = 0;
  seams_.before_step(*this);
  for (GradientBuffer* buffer : gradient_buffers()) buffer->clear();
  for (Ddp* wrapper : wrappers()) wrapper->begin_step();
  const auto hooks = watch_contributions(observer);
  run_passes(number, observer);
  for (const auto& [weight, hook] : hooks) weight.remove_hook(hook);
  for (Ddp* wrapper : wrappers()) wrapper->end_step();
  finish_gradients();
  show(observer, "grad", &Shard::grad);

  collectives_.phase = "clip";
  const bool skipped = job_.precision.loss_scale > 0 && overflowed();
  if (skipped) {
    loss_scale_ /= 2;
  } else {
    clip(observer);
    collectives_.phase = "update";
    for (Shard& shard : shards_) {
      if (shard.grad.defined()) optimizer_.update(shard);
    }
  }
  seams_.after_update(*this);
  show(observer, "updated", &Shard::weight);
  return !skipped;
}

}  // namespace gradparity::parallel
