#include "harness/parallel/shard.h"

namespace gradparity::parallel {

Shard::Shard(Placement where, const Collectives& collectives)
    : placement(std::move(where)),
      ranges(placement.ranges(collectives.size(kTp), collectives.index(kTp))),
      local_shape(placement.local_shape(collectives.size(kTp), collectives.index(kTp))),
      held{0, elements(local_shape)} {}

AxisNames Shard::cut_axes() const {
  AxisNames axes = placement.wrapper == Wrapper::fsdp ? placement.shard_axes : AxisNames{};
  if (placement.dim) axes.push_back(kTp[0]);
  return axes;
}

Tensor Shard::cut(const Tensor& whole) const {
  reference::Tensors parts;
  for (const Range& range : ranges) parts.push_back(whole.slice(*placement.dim, range.begin, range.end));
  const Tensor local = parts.empty() ? whole : parts.size() == 1 ? parts[0] : at::cat(parts, *placement.dim);
  return local.reshape(-1).slice(0, held.begin, held.end);
}

std::vector<Located> Shard::locate(const Tensor& values) const { return locate(values, held); }

std::vector<Located> Shard::locate(const Tensor& values, Range range) const {
  if (range.size() == 0) return {};
  Box local = Box::whole(local_shape);
  if (ranges.size() <= 1) {
    if (placement.dim) local.offset[*placement.dim] = ranges[0].begin;
    const std::vector<Box> boxes = boxes_of(local, range);
    if (boxes.size() > 1) return {{values, local, range}};
    return {{values.view(boxes[0].extent), boxes[0]}};
  }
  // Fused segments lie side by side here, and apart in the parameter.
  const int dim = *placement.dim;
  std::vector<Located> parts;
  Index taken = 0;
  for (const Box& box : boxes_of(local, range)) {
    const Tensor block = values.narrow(0, std::exchange(taken, taken + box.size()), box.size()).view(box.extent);
    Box segment = local;
    for (const Range& own : ranges) {
      segment.extent[dim] = own.size();
      if (auto both = intersect(box, segment)) {
        const Tensor part = block.narrow(dim, both->offset[dim] - box.offset[dim], both->extent[dim]).contiguous();
        both->offset[dim] += own.begin - segment.offset[dim];
        parts.push_back({part, *both});
      }
      segment.offset[dim] += own.size();
    }
  }
  return parts;
}

}  // namespace gradparity::parallel
