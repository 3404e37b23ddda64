// The numbers of a scenario that can be made smaller.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "harness/core/box.h"
#include "harness/core/json.h"

namespace gradparity::bisect {

struct Size {
  std::string name;  // "tp", "model.layers"
  std::function<Index(const Json&)> get;
  // Scenarios with this size set to the value. Each is tried only if those before it are invalid: the later ones also
  // change the sizes that must stay divisible.
  std::function<std::vector<Json>(const Json&, Index)> with;
  Index least = 1;
};

// The sizes of a resolved scenario with one layout, those that matter most first: ranks, layers, steps, rows, features.
std::vector<Size> sizes_of(const Json& scenario);

// A few values below `value`, in ascending order: all the small ones, then ever wider steps.
std::vector<Index> ladder_below(Index value);

}  // namespace gradparity::bisect
