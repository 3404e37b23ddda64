// What one rank holds of one parameter. TP cuts first, giving the local tensor; FSDP then keeps a range of that,
// flattened.
#pragma once

#include "harness/parallel/collectives.h"
#include "harness/parallel/placement.h"

namespace gradparity::parallel {

// Part of a shard's values, and where it lies in the whole parameter.
struct Located {
  Tensor values;  // contiguous
  Box box;
  std::optional<Range> flat;  // the values are this range of the flattened box
};

struct Shard {
  Shard(Placement where, const Collectives& collectives);

  Placement placement;
  std::vector<Range> ranges;  // of placement.dim
  Shape local_shape;
  Range held;  // of the flattened local tensor

  Tensor weight;      // [held], in the master dtype
  Tensor grad;        // [held], in the master dtype; undefined until the backward pass has ended, or if unused
  Tensor in_use;      // the local tensor in its compute dtype, while a pass needs it
  bool used = false;  // a backward pass of this step has reached it

  const std::string& name() const { return placement.name(); }
  bool trainable() const { return placement.parameter->trainable; }
  std::string gradient_key() const { return "grad/" + name(); }

  // The axes along which ranks hold different elements.
  AxisNames cut_axes() const;

  // This rank's elements of a tensor with the parameter's shape: [held].
  Tensor cut(const Tensor& whole) const;

  // Where `values`, [held], belong. Nothing for an empty shard.
  std::vector<Located> locate(const Tensor& values) const;

  // The same for a range of the flattened local tensor.
  std::vector<Located> locate(const Tensor& values, Range range) const;
};

}  // namespace gradparity::parallel
