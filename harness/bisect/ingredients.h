// The parts of a scenario that can be switched off, and its numbers that can be made smaller.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "harness/core/box.h"
#include "harness/core/json.h"
#include "harness/scenario/layout.h"

namespace gradparity::bisect {

struct Ingredient {
  std::string name;  // "tp", "accumulation", "bf16"
  // Works on any scenario that came from the first by switching others off, and leaves it alone if it is off already.
  std::function<void(Json&)> switch_off;
};

// What a resolved scenario with one layout and one precision has: its axes, its options, then its precision.
// The scenario's faults are none of them: they stand for the bug that is being looked for.
std::vector<Ingredient> ingredients_of(const Json& scenario);

scenario::Layout layout_of(const Json& scenario);
void set_layout(Json& scenario, const scenario::Layout& layout);

// The name of an entry of a scenario's "precisions".
std::string precision_name(const Json& precision);

// The numbers of a scenario that can be made smaller.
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
