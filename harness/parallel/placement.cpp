#include "harness/parallel/placement.h"

#include <algorithm>

#include "harness/parallel/collectives.h"

namespace gradparity::parallel {
namespace {

using reference::Blueprint;
using reference::Style;
using Kind = reference::Parameter::Kind;

void cut_for_tp(const Blueprint& blueprint, const Strings& regions, bool sp, Placement& placement) {
  const reference::Parameter& parameter = *placement.parameter;
  const reference::PlanEntry* entry = blueprint.planned(parameter.module);
  const Style style = entry != nullptr ? entry->style : Style::region;
  if (style == Style::vocabulary) placement.dim = 0;
  if (style == Style::column && parameter.kind != Kind::lora_a) {
    placement.dim = parameter.kind == Kind::weight ? parameter.output_dim : 0;
    placement.segments = entry->segments;
  }
  if (style == Style::row && parameter.kind == Kind::weight) placement.dim = 1 - parameter.output_dim;
  if (style == Style::row && parameter.kind == Kind::lora_a) placement.dim = 1;
  if (placement.dim) {
    if (placement.segments.empty()) placement.segments = {parameter.shape[*placement.dim]};
    return;
  }
  // A row linear's bias comes after the sum, where the region has ended.
  const bool after_sum = style == Style::row && parameter.kind == Kind::bias;
  const bool inside =
      std::ranges::any_of(regions, [&](const std::string& region) { return within(region, parameter.name); });
  placement.partial = sp || (inside && !after_sum);
}

void share_among_data_ranks(const scenario::Layout& layout, Placement& placement) {
  const AxisNames apart = placement.owner ? kEp : AxisNames{};
  placement.shard_axes = without(layout.shard_axes(), apart);
  placement.replica_axes = without(placement.wrapper == Wrapper::fsdp ? layout.replica_axes() : kTokens, apart);
}

// Parameters are in the order of their first use, so those outside the blocks come before the first or after the last.
void assign_stages(const Blueprint& blueprint, int stages, std::vector<Placement>& placements) {
  std::map<std::string, int> of_block;
  for (int stage = 0; stage < stages; ++stage) {
    const Range layers = layers_of(blueprint, stages, stage);
    for (Index layer = layers.begin; layer < layers.end; ++layer) of_block[blueprint.blocks[layer]] = stage;
  }
  int stage = 0;
  for (Placement& placement : placements) {
    const auto block =
        std::ranges::find_if(of_block, [&](const auto& item) { return within(item.first, placement.name()); });
    if (block != of_block.end()) stage = block->second;
    placement.stages = {stage};
    if (placement.parameter->shared && stage + 1 < stages) placement.stages.push_back(stages - 1);
  }
}

void choose_keeper(const scenario::Sharding& sharding, const Strings& units, const Strings& replicated,
                   Placement& placement) {
  const reference::Parameter& parameter = *placement.parameter;
  const auto holds = [&](const std::string& module) { return within(module, parameter.module); };
  if (std::ranges::any_of(replicated, holds)) return;
  if (covers_any(sharding.ignored, parameter.name)) {
    placement.wrapper = Wrapper::apart;
  } else if (sharding.fsdp != scenario::Sharding::Fsdp::no_shard) {
    placement.wrapper = Wrapper::fsdp;
    // The innermost unit has it. A tied weight is needed outside its module, so it stays with the root.
    for (const std::string& unit : units) {
      if (!parameter.shared && holds(unit) && unit.size() > placement.unit.size()) placement.unit = unit;
    }
  }
}

}  // namespace

Range layers_of(const Blueprint& blueprint, int stages, int stage) {
  return balanced(std::ssize(blueprint.blocks), stages, stage);
}

bool Placement::is_held(int stage, int ep_index) const {
  return std::ranges::count(stages, stage) > 0 && owner.value_or(ep_index) == ep_index;
}

bool within(const std::string& module, const std::string& name) {
  return name.starts_with(module) && (name.size() == module.size() || name[module.size()] == '.');
}

std::vector<Range> Placement::ranges(int tp, int index) const {
  std::vector<Range> held;
  Index start = 0;
  for (Index size : segments) {
    const Range part = balanced(size, tp, index);
    held.push_back({start + part.begin, start + part.end});
    start += size;
  }
  return held;
}

Shape Placement::local_shape(int tp, int index) const {
  Shape shape = parameter->shape;
  if (!dim) return shape;
  shape[*dim] = 0;
  for (const Range& range : ranges(tp, index)) shape[*dim] += range.size();
  return shape;
}

std::vector<Placement> place_parameters(const Blueprint& blueprint, const scenario::Layout& layout,
                                        const scenario::Sharding& sharding) {
  const Strings units = blueprint.units(sharding), replicated = blueprint.matching(sharding.ddp_modules);
  Strings regions = blueprint.modules;
  std::erase_if(regions, [&](const std::string& module) {
    const reference::PlanEntry* entry = blueprint.planned(module);
    return entry == nullptr || entry->style != Style::region;
  });

  std::vector<Placement> placements;
  for (const reference::Parameter& parameter : blueprint.parameters()) {
    Placement& placement = placements.emplace_back(Placement{&parameter});
    if (layout.tp) cut_for_tp(blueprint, regions, layout.sp, placement);
    if (layout.fsdp) choose_keeper(sharding, units, replicated, placement);
    if (const auto expert = blueprint.expert_of(parameter); expert && layout.ep > 1)
      placement.owner = static_cast<int>(*expert * *layout.ep / blueprint.experts);
    share_among_data_ranks(layout, placement);
  }
  if (layout.pp) assign_stages(blueprint, *layout.pp, placements);
  return placements;
}

}  // namespace gradparity::parallel
