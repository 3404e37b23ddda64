// The parts of a scenario that can be switched off.
#pragma once

#include <functional>
#include <string>
#include <vector>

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

struct LayoutAxis {
  const char* name;
  std::optional<int> scenario::Layout::* size;
};
inline const std::vector<LayoutAxis> kAxes{{"ddp", &scenario::Layout::ddp}, {"fsdp", &scenario::Layout::fsdp},
                                           {"tp", &scenario::Layout::tp},   {"pp", &scenario::Layout::pp},
                                           {"cp", &scenario::Layout::cp},   {"ep", &scenario::Layout::ep}};

}  // namespace gradparity::bisect
