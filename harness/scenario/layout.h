// How a run spreads over ranks: "fsdp=2,tp=2,sp".
#pragma once

#include <functional>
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
  std::optional<int> pp, cp;
  std::optional<int> ep;  // divides the data ranks, and adds none

  // Takes any case, spacing and order. `where` starts the message of the InputError.
  static Layout parse(std::string_view text, const std::string& where = "layout");

  std::string name() const;  // canonical: "single", or "pp=2,ddp=2,fsdp=2,cp=2,tp=2,sp,ep=2"

  // The named axes, in the order pp, ddp, fsdp, ep, cp, tp. The axis ep takes its ranks from fsdp, and what that cannot
  // give from ddp, and leaves those smaller. Where it needs both, ddp's part is an axis of its own, outer_ep.
  Mesh mesh() const;
  AxisNames shard_axes() const;    // fsdp, and what ep took from it
  AxisNames replica_axes() const;  // ddp, what ep took from it, and cp

  int data_ranks() const { return ddp.value_or(1) * fsdp.value_or(1); }
  int tensor_ranks() const { return tp.value_or(1); }
  int ranks() const { return data_ranks() * tensor_ranks() * pp.value_or(1) * cp.value_or(1); }
  bool experts_fit() const { return data_ranks() % ep.value_or(1) == 0; }
  bool operator==(const Layout&) const = default;
};

// A scenario that names no layout runs those of these that its model and batch allow.
std::vector<Layout> default_layouts();
constexpr int kDefaultRanks = 4;  // of those

// `single`, then each kind of default_layouts() on as many of `ranks` as `allowed` permits. On kDefaultRanks, kinds
// shrink only if none fits as it is.
std::vector<Layout> fit_default_layouts(int ranks, const std::function<bool(const Layout&)>& allowed);

struct LayoutAxis {
  const char* name;
  std::optional<int> Layout::* size;
};

// In the order of a layout's name.
inline const std::vector<LayoutAxis> kLayoutAxes{{"pp", &Layout::pp}, {"ddp", &Layout::ddp}, {"fsdp", &Layout::fsdp},
                                                 {"cp", &Layout::cp}, {"tp", &Layout::tp},   {"ep", &Layout::ep}};

}  // namespace gradparity::scenario
