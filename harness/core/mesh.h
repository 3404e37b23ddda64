// A mesh of ranks with named axes.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "harness/core/enums.h"

namespace gradparity::inline core {

// What an axis splits: the rows, nothing that ranks compute on, the layers, or the positions of each row.
GRADPARITY_ENUM(Role, data, tensor, pipeline, context);

struct Axis {
  std::string name;
  Role role = Role::data;
  int size = 1;
  // Its ranks hold different experts. Experts lie on a second mesh over the same ranks, and a Mesh is cut finely enough
  // that both are made of its axes: these deal the experts out, and the others repeat or shard them.
  bool experts = false;

  bool shares_rows() const { return role != Role::data; }
  bool splits_layers() const { return role == Role::pipeline; }
  // Its ranks have their own terms of the loss, and so of each gradient.
  bool splits_tokens() const { return role == Role::data || role == Role::context; }
  // Its ranks may have parameters of different names.
  bool splits_model() const { return splits_layers() || experts; }

  bool operator==(const Axis&) const = default;
};

using AxisProperty = bool (Axis::*)() const;

using AxisNames = std::vector<std::string>;

// A rank's index on each axis.
using Place = std::vector<int>;

struct Mesh {
  std::vector<Axis> axes;

  int size() const;
  int size(Role role) const;
  int size(AxisProperty property) const;
  int size(const AxisNames& names) const;  // an axis that the mesh lacks has size 1
  std::optional<std::size_t> find(const std::string& name) const;

  // Those of `names` that have more than one rank, in the mesh's order.
  AxisNames wide(const AxisNames& names) const;

  // The axes of more than one rank that have the property.
  AxisNames axes_that(AxisProperty property) const;

  // The engine numbers ranks row by row, the last axis fastest. A capture states each rank's place instead.
  Place place_of(int rank) const;
  int index_of(int rank, const std::string& name) const;

  // The ranks that differ from `rank` on these axes alone, itself included, in ascending order.
  std::vector<int> group_of(int rank, const AxisNames& names) const;

  std::string describe() const;  // "ddp=2,tp=4", or "single"
  bool operator==(const Mesh&) const = default;
};

}  // namespace gradparity::inline core
