// How a layout treats each parameter, as data. It follows from the blueprint alone, so it is known before any rank
// runs.
#pragma once

#include "reference/blueprint.h"

namespace gradparity::parallel {

// Who reduces a gradient over the data axes.
enum class Wrapper : std::uint8_t {
  ddp,    // whole on every data rank; reduced in buckets during the backward pass
  fsdp,   // sharded over the fsdp axis
  apart,  // ignored by FSDP: whole, and reduced after the backward pass
};

struct Placement {
  const reference::Parameter* parameter = nullptr;

  // Tensor parallelism cuts dimension `dim`, and each of its fused `segments` by itself.
  std::optional<int> dim;
  Shape segments;
  bool partial = false;  // whole on every tp rank, each of which computes a part of the gradient

  Wrapper wrapper = Wrapper::ddp;
  std::string unit;  // FSDP's; empty for the root

  // The axes over which FSDP shards it, and those whose ranks hold the same elements and sum their gradients.
  AxisNames shard_axes{"fsdp"}, replica_axes{"ddp", "fsdp"};

  std::vector<int> stages{0};  // that hold it: two for a weight that is tied across them
  std::optional<int> owner;    // for an expert's, the ep rank that holds it

  bool is_held(int stage, int ep_index) const;

  const std::string& name() const { return parameter->name; }

  // The stretches of `dim` that one tp rank holds, side by side.
  std::vector<Range> ranges(int tp, int index) const;
  Shape local_shape(int tp, int index) const;
};

// In the blueprint's order. The blueprint must outlive them.
std::vector<Placement> place_parameters(const reference::Blueprint& blueprint, const scenario::Layout& layout,
                                        const scenario::Sharding& sharding);

// The blueprint's blocks that one stage runs.
Range layers_of(const reference::Blueprint& blueprint, int stages, int stage);

// Whether `name` is `module` or lies inside it.
bool within(const std::string& module, const std::string& name);

}  // namespace gradparity::parallel
