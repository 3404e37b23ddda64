// A mesh of ranks with named axes.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace gradparity::inline core {

// Ranks along a data axis see different rows; along a tensor axis they share them.
enum class Role : std::uint8_t { data, tensor };

struct Axis {
  std::string name;
  Role role = Role::data;
  int size = 1;
  bool operator==(const Axis&) const = default;
};

using AxisNames = std::vector<std::string>;

// A rank's index on each axis.
using Place = std::vector<int>;

struct Mesh {
  std::vector<Axis> axes;

  int size() const;
  int size(Role role) const;
  int size(const AxisNames& names) const;  // an axis that the mesh lacks has size 1
  std::optional<std::size_t> find(const std::string& name) const;

  // Those of `names` that have more than one rank, in the mesh's order.
  AxisNames wide(const AxisNames& names) const;

  // The engine numbers ranks row by row, the last axis fastest. A capture states each rank's place instead.
  Place place_of(int rank) const;
  int index_of(int rank, const std::string& name) const;

  // The ranks that differ from `rank` on these axes alone, itself included, in ascending order.
  std::vector<int> group_of(int rank, const AxisNames& names) const;

  std::string describe() const;  // "ddp=2,tp=4", or "single"
  bool operator==(const Mesh&) const = default;
};

}  // namespace gradparity::inline core
