// The defaults that depend on how many ranks a job has.
#pragma once

#include <functional>

#include "harness/scenario/scenario.h"

namespace gradparity::scenario {

constexpr int kDefaultRanks = 4;  // of default_layouts()

// `single`, then each kind of default_layouts() on as many of `ranks` as `allowed` permits. On kDefaultRanks, kinds
// shrink only if none fits as it is.
std::vector<Layout> fit_default_layouts(int ranks, const std::function<bool(const Layout&)>& allowed);

// Where the scenario names neither layouts nor a batch, its batch also divides among this many ranks.
Scenario read_scenario_for(int ranks, const Path& path, const Flags& flags);

}  // namespace gradparity::scenario
