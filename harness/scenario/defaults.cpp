#include "harness/scenario/defaults.h"

#include <algorithm>

namespace gradparity::scenario {
namespace {

// The layouts of `kind`'s axes on exactly this many ranks. Of two axes, the inner one grows first.
std::vector<Layout> resized(const Layout& kind, int ranks) {
  Layout layout = kind;
  std::vector<std::optional<int>*> axes{&layout.ddp, &layout.fsdp, &layout.tp};
  std::erase_if(axes, [](const auto* axis) { return !*axis; });
  if (axes.size() == 1) {
    *axes[0] = ranks;
    return {layout};
  }
  std::vector<Layout> layouts;
  for (int outer = 2; axes.size() == 2 && outer < ranks; ++outer) {
    if (ranks % outer != 0) continue;
    *axes[0] = outer;
    *axes[1] = ranks / outer;
    layouts.push_back(layout);
  }
  return layouts;
}

std::optional<Layout> largest(const Layout& kind, int ranks, const std::function<bool(const Layout&)>& allowed) {
  for (; ranks > 1; --ranks) {
    for (const Layout& layout : resized(kind, ranks)) {
      if (allowed(layout)) return layout;
    }
  }
  return std::nullopt;
}

}  // namespace

std::vector<Layout> fit_default_layouts(int ranks, const std::function<bool(const Layout&)>& allowed) {
  std::vector<Layout> layouts(1);
  for (const Layout& layout : default_layouts()) {
    if (ranks == kDefaultRanks && layout.ranks() == ranks && allowed(layout)) layouts.push_back(layout);
  }
  if (layouts.size() > 1) return layouts;
  for (const Layout& kind : default_layouts()) {
    if (const auto layout = largest(kind, std::min(ranks, kMostRanks), allowed)) layouts.push_back(*layout);
  }
  return layouts;
}

}  // namespace gradparity::scenario
