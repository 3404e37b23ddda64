#include "reference/blueprint.h"

#include <algorithm>
#include <cmath>
#include <stdexcept>

namespace gradparity::reference {
namespace {

using scenario::Grouping;

// Keeps a product's outputs as large as its inputs.
double deviation_for(Index inputs) { return 1 / std::sqrt(static_cast<double>(inputs)); }

using Obstacle = std::optional<std::string>;

Obstacle obstacle_to_pp(const Blueprint& blueprint, const scenario::Layout& layout, const scenario::Data& /*data*/) {
  if (!layout.pp) return std::nullopt;
  if (!blueprint.pipelined)
    return fmt::format("layouts: {} needs a model that is one chain of layers, and this is none; remove pp",
                       layout.name());
  if (std::ssize(blueprint.blocks) >= *layout.pp) return std::nullopt;
  return fmt::format(
      "model.layers: {0} cannot be split among the {1} pp ranks of layout {2}; choose a pp that is at most {0}, or "
      "change model.layers",
      blueprint.blocks.size(), *layout.pp, layout.name());
}

Obstacle obstacle_to_cp(const Blueprint& blueprint, const scenario::Layout& layout, const scenario::Data& data) {
  if (!layout.cp) return std::nullopt;
  if (!blueprint.context_parallel)
    return fmt::format("layouts: {} asks for context parallelism, which this model does not support; remove cp",
                       layout.name());
  if (*layout.cp == 1 || data.sequence % (2 * Index{*layout.cp}) == 0) return std::nullopt;
  return fmt::format(
      "data.sequence: {0} cannot be split into two chunks for each of the {1} cp ranks of layout {2}; make it a "
      "multiple of {3}",
      data.sequence, *layout.cp, layout.name(), 2 * *layout.cp);
}

Obstacle obstacle_to_tp(const Blueprint& blueprint, const scenario::Layout& layout, const scenario::Data& data) {
  if (!layout.tp) return std::nullopt;
  const std::string name = layout.name();
  if (blueprint.plan.empty())
    return fmt::format("layouts: {} needs a tensor-parallel plan, and this model has none; remove tp", name);
  if (layout.sp && !blueprint.sequence_parallel) {
    return fmt::format("layouts: {} asks for sequence parallelism, which this model does not support; remove sp", name);
  }
  std::vector<SizeCheck> checks = blueprint.size_checks;
  if (layout.sp)
    checks.push_back(
        {layout.cp > 1 ? "data.sequence / cp" : "data.sequence", data.sequence / layout.cp.value_or(1), false});
  for (const auto& [field, size, divides] : checks) {
    if (divides ? size % *layout.tp == 0 : size >= *layout.tp) continue;
    return fmt::format(
        "{}: {} cannot be split among the {} tp ranks of layout {}; choose a tp that {} {}, or change {}", field, size,
        *layout.tp, name, divides ? "divides" : "is at most", size, field);
  }
  return std::nullopt;
}

Obstacle obstacle_to_ep(const Blueprint& blueprint, const scenario::Layout& layout, const scenario::Data& /*data*/) {
  if (!layout.ep || (blueprint.experts > 0 && blueprint.experts % *layout.ep == 0)) return std::nullopt;
  if (blueprint.experts == 0)
    return fmt::format(
        "layouts: {} shards experts, and this model has none; remove ep, or take a model with experts, such as a "
        "llama with model.experts",
        layout.name());
  return fmt::format(
      "model.experts: {0} cannot be split among the {1} ep ranks of layout {2}; choose an ep that divides {0}, or "
      "change model.experts",
      blueprint.experts, *layout.ep, layout.name());
}

}  // namespace

const Parameter* Blueprint::find(const std::string& name) const {
  const auto found = positions_.find(name);
  return found == positions_.end() ? nullptr : &parameters_[found->second];
}

const Parameter& Blueprint::parameter(const std::string& name) const {
  const Parameter* found = find(name);
  if (found == nullptr) throw std::logic_error("the model's blueprint lacks the parameter " + name);
  return *found;
}

const PlanEntry* Blueprint::planned(const std::string& module) const {
  const auto found = std::ranges::find_if(plan, [&](const PlanEntry& entry) { return matches(entry.pattern, module); });
  return found == plan.end() ? nullptr : &*found;
}

std::optional<Index> Blueprint::expert_of(const Parameter& parameter) const {
  const auto found = linears_.find(parameter.module);
  return found == linears_.end() ? std::nullopt : found->second.expert;
}

Strings Blueprint::matching(const Strings& patterns) const {
  Strings found;
  Strings outer(patterns.size());  // what each pattern matched last
  for (const std::string& module : modules) {
    for (std::size_t i = 0; i < patterns.size(); ++i) {
      if (!matches(patterns[i], module) || module.starts_with(outer[i] + ".")) continue;
      outer[i] = module;
      if (found.empty() || found.back() != module) found.push_back(module);
    }
  }
  return found;
}

Strings Blueprint::units(const scenario::Sharding& sharding) const {
  return sharding.units ? matching(*sharding.units) : blocks;
}

Strings Blueprint::recomputed(const scenario::Train& train) const {
  return train.recompute_blocks ? blocks : matching(train.recompute);
}

std::optional<std::string> Blueprint::obstacle(const scenario::Layout& layout, const scenario::Data& data) const {
  for (const auto check : {obstacle_to_pp, obstacle_to_cp, obstacle_to_tp, obstacle_to_ep}) {
    if (auto found = check(*this, layout, data)) return found;
  }
  return std::nullopt;
}

Parameter& Blueprint::add(Parameter parameter) {
  if (!positions_.emplace(parameter.name, parameters_.size()).second) {
    throw std::logic_error("the model's blueprint already has the parameter " + parameter.name);
  }
  return parameters_.emplace_back(std::move(parameter));
}

void Blueprint::add_module(const std::string& name, bool watch) {
  modules.push_back(name);
  if (watch) watched.insert(name);
}

void Blueprint::add_block(const std::string& name) {
  add_module(name, true);
  blocks.push_back(name);
}

void Blueprint::add_linear(const Linear& linear) {
  add_module(linear.name);
  linears_[linear.name] = linear;
  add({.name = linear.name + ".weight",
       .shape = linear.transposed ? Shape{linear.in, linear.out} : Shape{linear.out, linear.in},
       .module = linear.name,
       .output_dim = linear.transposed ? 1 : 0,
       .head_dim = linear.head_dim,
       .grouping = linear.grouping,
       .deviation = deviation_for(linear.in)});
  if (!linear.bias) return;
  add({.name = linear.name + ".bias",
       .shape = {linear.out},
       .module = linear.name,
       .kind = Parameter::Kind::bias,
       .head_dim = linear.head_dim,
       .grouping = Grouping::adam});
}

void Blueprint::add_norm(const std::string& name, Index dim, bool bias, bool watch) {
  add_module(name, watch);
  add({.name = name + ".weight", .shape = {dim}, .module = name, .mean = 1});
  if (!bias) return;
  add({.name = name + ".bias",
       .shape = {dim},
       .module = name,
       .kind = Parameter::Kind::bias,
       .grouping = Grouping::adam});
}

void Blueprint::add_embedding(const std::string& name, Index count, Index dim, bool tied) {
  add_module(name);
  add({.name = name + ".weight",
       .shape = {count, dim},
       .module = name,
       .shared = tied,
       .grouping = Grouping::neuron,
       .deviation = tied ? deviation_for(dim) : 1});
}

std::string Blueprint::add_head(const std::string& name, const std::string& embedding) {
  add_module(name);
  language = true;
  const Parameter& table = parameter(embedding + ".weight");
  if (table.shared) return table.name;
  return add({.name = name + ".weight",
              .shape = table.shape,
              .module = name,
              .grouping = Grouping::neuron,
              .deviation = deviation_for(table.shape[1])})
      .name;
}

void Blueprint::freeze(const Strings& patterns) {
  for (Parameter& parameter : parameters_) {
    if (covers_any(patterns, parameter.name)) parameter.trainable = false;
  }
}

void Blueprint::add_lora(const Strings& targets, Index rank, double alpha) {
  freeze({"*"});
  positions_.clear();
  for (const Parameter& parameter : std::exchange(parameters_, {})) {
    add(parameter);
    const auto found = linears_.find(parameter.module);
    if (found == linears_.end() || parameter.kind != Parameter::Kind::weight) continue;
    Linear& linear = found->second;
    if (!covers_any(targets, linear.name)) continue;
    linear.lora_scale = alpha / static_cast<double>(rank);
    add({.name = linear.name + ".lora_a.weight",
         .shape = {rank, linear.in},
         .module = linear.name,
         .kind = Parameter::Kind::lora_a,
         .grouping = Grouping::neuron,
         .deviation = deviation_for(linear.in)});
    // B usually starts at zero, which would leave A without a gradient to check.
    add({.name = linear.name + ".lora_b.weight",
         .shape = {linear.out, rank},
         .module = linear.name,
         .kind = Parameter::Kind::lora_b,
         .head_dim = linear.head_dim,
         .grouping = Grouping::neuron,
         .deviation = 0.1 * deviation_for(rank)});
  }
}

void Blueprint::use_float8(const Strings& targets) {
  for (auto& [name, linear] : linears_) linear.float8 = !linear.routes && covers_any(targets, name);
}

}  // namespace gradparity::reference
