#include "harness/parallel/context.h"

#include <algorithm>

#include "reference/model.h"

namespace gradparity::parallel {

using reference::Style;

ShardedContext::ShardedContext(const Workspace& workspace, const reference::Blueprint& blueprint,
                               const scenario::Layout& layout, const std::deque<Shard>& shards,
                               const reference::NamedTensors& buffers, Fsdp& fsdp)
    : Context(blueprint, workspace.scenario, workspace.precision, workspace.device),
      workspace_(workspace),
      buffers_(buffers),
      fsdp_(fsdp),
      tp_(workspace, layout.sp),
      cp_(workspace),
      stage_(workspace, blueprint),
      sp_(layout.sp) {
  for (const Shard& shard : shards) shards_[shard.name()] = &shard;
  for (const std::string& module : layout.tp ? blueprint.modules : Strings{}) {
    if (const reference::PlanEntry* entry = blueprint.planned(module)) styles_[module] = entry->style;
  }
  for (const std::string& module : blueprint.recomputed(scenario_.train)) {
    recomputed_[module] = trains(module) || std::ranges::any_of(shards, [](const Shard& shard) {
                            return shard.trainable() && shard.placement.parameter->shared;
                          });
  }
}

// By the whole model's parameters, so that ranks with different experts agree.
bool ShardedContext::trains(const std::string& module) const {
  return std::ranges::any_of(blueprint().parameters(), [&](const reference::Parameter& parameter) {
    return parameter.trainable && within(module, parameter.name);
  });
}

bool ShardedContext::has_style(const std::string& module, Style style) const {
  const auto found = styles_.find(module);
  return found != styles_.end() && found->second == style;
}

Tensor ShardedContext::param(const std::string& name) {
  const Tensor& weight = shards_.at(name)->in_use;
  TORCH_CHECK(weight.storage().nbytes() > 0, "the model reads ", name,
              " outside its module; mark the parameter as shared");
  return weight;
}

Tensors ShardedContext::run_module(const std::string& name, const Tensors& inputs, const Body& body) {
  const Body in_region = [this, name, body](const Tensors& outside) {
    Tensors inside = outside;
    if (has_style(name, Style::region)) {
      for (Tensor& input : inside) input = tp_.enter(name, input);
    }
    Tensors outputs = body(inside);
    workspace_.seams.module_output(name, outputs);
    return outputs;
  };
  const Body as_unit = [this, name, in_region](const Tensors& given) { return fsdp_.run(name, given, in_region); };
  const auto recompute = recomputed_.find(name);
  if (recompute == recomputed_.end() || !at::GradMode::is_enabled()) return as_unit(inputs);
  return recomputed(inputs, as_unit, recompute->second);
}

bool ShardedContext::bias_before_sum(const reference::Linear& linear) const {
  bool before = false;
  if (has_style(linear.name, Style::row)) workspace_.seams.bias_before_sum(linear.name, before);
  return before;
}

Tensor ShardedContext::combine(const reference::Linear& linear, const Tensor& product) {
  if (!has_style(linear.name, Style::row) || linear.expert) return product;
  return tp_.leave(linear.name, bias_before_sum(linear) ? Context::add_bias(linear, product) : product);
}

Tensor ShardedContext::add_bias(const reference::Linear& linear, const Tensor& y) {
  return bias_before_sum(linear) ? y : Context::add_bias(linear, y);
}

Tensor ShardedContext::look_up(const std::string& name, const Tensor& given) {
  const reference::PlanEntry* entry = cp_.cuts() ? blueprint().planned(name) : nullptr;
  const Tensor ids = entry != nullptr && entry->style == Style::vocabulary ? cp_.cut(given) : given;
  if (!has_style(name, Style::vocabulary)) return Context::look_up(name, ids);
  const std::string weight = name + ".weight";
  return tp_.look_up(name, param(weight), blueprint().parameter(weight).shape[0], ids);
}

// In chunks of positions, so that only one chunk's logits are ever held twice.
Tensor ShardedContext::cross_entropy(const std::string& head, const std::string& weight, const Tensor& x,
                                     const Tensor& labels) {
  std::string name = weight;
  workspace_.seams.head_weight(head, name);
  const bool cut = has_style(head, Style::vocabulary);
  const Tensors inputs = (cut ? tp_.enter(head, x) : x).chunk(scenario_.train.loss_chunks, 1);
  const Tensors targets = cp_.cut(labels).chunk(scenario_.train.loss_chunks, 1);
  Tensor sum;
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    const Tensor part = cut ? tp_.cross_entropy(reference::widen(matmul(head, inputs[i], param(name))).flatten(0, -2),
                                                blueprint().parameter(name).shape[0], targets[i].flatten())
                            : Context::cross_entropy(head, name, inputs[i], targets[i]);
    sum = i == 0 ? part : sum + part;
  }
  return sum;
}

Tensor ShardedContext::split_sequence(const Tensor& x) {
  const Tensor own = cp_.cut(x);
  return sp_ ? own.slice(1, tp_.positions().begin, tp_.positions().end) : own;
}

Tensor ShardedContext::places(Index count) {
  Tensor own = cp_.cuts() ? cp_.places() : Context::places(count);
  workspace_.seams.rotary_places(own);
  return own;
}

Tensor ShardedContext::over_positions(const Tensor& sum) {
  Tensor all = sum.clone(at::MemoryFormat::Contiguous);
  workspace_.collectives.all_reduce(all, kCp);
  return all;
}

Tensor ShardedContext::attention(const std::string& site, const reference::Attention& settings, const Tensor& q,
                                 const Tensor& k, const Tensor& v) {
  if (!cp_.cuts()) return Context::attention(site, settings, q, k, v);
  if (settings.dropout == 0) return cp_.attend(settings, q, k, v, {});
  const Index sequence = scenario_.data.sequence;
  const Tensor kept =
      mask(site, {q.size(0), q.size(1), sequence, sequence}, settings.dropout, {.total = settings.heads});
  return cp_.attend(settings, q, k, v, kept.index_select(2, cp_.places()).to(q.device()));
}

Tensor ShardedContext::choose(const std::string& router, const Tensor& logits, Index top_k) {
  Tensor seen = logits;
  workspace_.seams.router_logits(seen);
  return Context::choose(router, seen, top_k);
}

Tensor ShardedContext::gates(const std::string& /*mixture*/, const Tensor& weights, const Tensor& chosen) {
  Tensor used = weights;
  workspace_.seams.gates(used, chosen);
  return used;
}

Tensor ShardedContext::run_experts(const std::string& mixture, const Tensor& tokens, const Tensor& counts,
                                   const reference::Expert& expert) {
  if (workspace_.collectives.size(kEp) == 1) return Context::run_experts(mixture, tokens, counts, expert);
  return dispatch_and_combine(workspace_.collectives, tokens, counts, expert, trains(mixture));
}

// The gates weigh each expert's partial outputs, so one sum serves them all.
Tensors ShardedContext::leave_mixture(const std::string& mixture, const Tensor& y, const Tensor& tally) {
  if (!has_style(mixture, Style::region)) return {y, tally};
  return {tp_.leave(mixture, y), tp_.leave_whole(tally)};
}

reference::Window ShardedContext::window(const Tensor& x, const reference::Cut& cut) {
  reference::Window place = Context::window(x, cut);
  if (x.size(cut.dim) < cut.total) place.offset[cut.dim] = tp_.part_of(cut.total).begin;
  workspace_.seams.dropout_window(place, cut);
  return place;
}

// On the CPU.
Tensor ShardedContext::mask(const std::string& site, const Shape& shape, double p, const reference::Cut& cut) {
  std::string stream = site;
  workspace_.seams.dropout_site(stream, workspace_.collectives.phase == "backward");
  return Context::dropout(stream, at::ones(shape), p, cut) != 0;
}

// A cp rank's positions are no one window, so it cuts them out of whole rows' masks.
Tensor ShardedContext::dropout(const std::string& site, const Tensor& x, double p, const reference::Cut& cut) {
  if (p == 0) return x;
  Shape shape = x.sizes().vec();
  if (cp_.cuts()) shape[1] = scenario_.data.sequence;
  const Tensor kept = mask(site, shape, p, cut);
  return x * (cp_.cuts() ? split_sequence(kept) : kept).to(x.device()) / (1 - p);
}

Tensor ShardedContext::amax(const reference::Linear& linear, reference::Operand operand, const Tensor& local) {
  AxisNames axes = operand == reference::Operand::weight ? kTp : without(kWorld, kPp);
  if (linear.expert) axes = without(axes, kEp);
  workspace_.seams.amax_axes(axes);
  Tensor largest = local.clone();
  workspace_.collectives.all_reduce(largest, axes, Reduce::max);
  return largest;
}

}  // namespace gradparity::parallel
