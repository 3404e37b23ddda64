#include "harness/core/mesh.h"

#include <algorithm>

namespace gradparity::inline core {
namespace {

bool among(const AxisNames& names, const Axis& axis) { return std::ranges::find(names, axis.name) != names.end(); }

}  // namespace

int Mesh::size() const {
  int product = 1;
  for (const Axis& axis : axes) product *= axis.size;
  return product;
}

int Mesh::size(AxisProperty property) const { return size(axes_that(property)); }

AxisNames Mesh::axes_that(AxisProperty property) const {
  AxisNames names;
  for (const Axis& axis : axes) {
    if (axis.size > 1 && (axis.*property)()) names.push_back(axis.name);
  }
  return names;
}

int Mesh::size(Role role) const {
  int product = 1;
  for (const Axis& axis : axes) product *= axis.role == role ? axis.size : 1;
  return product;
}

int Mesh::size(const AxisNames& names) const {
  int product = 1;
  for (const Axis& axis : axes) product *= among(names, axis) ? axis.size : 1;
  return product;
}

std::optional<std::size_t> Mesh::find(const std::string& name) const {
  const auto found = std::ranges::find(axes, name, &Axis::name);
  if (found == axes.end()) return std::nullopt;
  return found - axes.begin();
}

AxisNames Mesh::wide(const AxisNames& names) const {
  AxisNames kept;
  for (const Axis& axis : axes) {
    if (axis.size > 1 && among(names, axis)) kept.push_back(axis.name);
  }
  return kept;
}

Place Mesh::place_of(int rank) const {
  Place place(axes.size());
  for (std::size_t a = axes.size(); a-- > 0;) {
    place[a] = rank % axes[a].size;
    rank /= axes[a].size;
  }
  return place;
}

int Mesh::index_of(int rank, const std::string& name) const {
  const auto axis = find(name);
  return axis ? place_of(rank)[*axis] : 0;
}

std::vector<int> Mesh::group_of(int rank, const AxisNames& names) const {
  const Place place = place_of(rank);
  std::vector<int> group{0};
  for (std::size_t a = 0; a < axes.size(); ++a) {
    const bool free = among(names, axes[a]);
    std::vector<int> longer;
    for (int prefix : group) {
      for (int i = 0; i < (free ? axes[a].size : 1); ++i)
        longer.push_back(prefix * axes[a].size + (free ? i : place[a]));
    }
    group = std::move(longer);
  }
  return group;
}

std::string Mesh::describe() const {
  std::string text;
  for (const Axis& axis : axes) text += (text.empty() ? "" : ",") + axis.name + "=" + std::to_string(axis.size);
  return text.empty() ? "single" : text;
}

}  // namespace gradparity::inline core
