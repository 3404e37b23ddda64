// How a run spreads over ranks: "fsdp=2,tp=2,sp".
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "harness/core/mesh.h"

namespace gradparity::scenario {

constexpr int kMostRanks = 4096;

// An axis that is named with size 1 stays in the mesh: "ddp=4,fsdp=1" runs FSDP's code, and "ddp=4" does not.
struct Layout {
  std::optional<int> ddp, fsdp, tp;
  bool sp = false;

  // Takes any case, spacing and order. `where` starts the message of the InputError.
  static Layout parse(std::string_view text, const std::string& where = "layout");

  std::string name() const;  // canonical: "single", or "ddp=2,fsdp=2,tp=2,sp"
  Mesh mesh() const;         // the named axes, in the order ddp, fsdp, tp
  int data_ranks() const { return ddp.value_or(1) * fsdp.value_or(1); }
  int tensor_ranks() const { return tp.value_or(1); }
  int ranks() const { return data_ranks() * tensor_ranks(); }
  bool operator==(const Layout&) const = default;
};

// A scenario that names no layout runs those of these that its model and batch allow.
std::vector<Layout> default_layouts();

}  // namespace gradparity::scenario
