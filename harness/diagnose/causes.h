// Every cause that a finding can have, with what `gradparity explain` says of it.
#pragma once

#include <string_view>
#include <vector>

#include "harness/diagnose/names.h"

namespace gradparity::diagnose {

struct Explanation {
  Named<Cause> cause;
  std::string evidence;
  std::string help;                          // one line, for a finding
  std::string pytorch, megatron, deepspeed;  // the usual mistakes
  std::string next;                          // what to try
};

const std::vector<Explanation>& explanations();
const Explanation& explanation_of(Cause cause);

// As a user may type it. Throws InputError with the nearest name.
Cause cause_named(std::string_view name);

}  // namespace gradparity::diagnose
