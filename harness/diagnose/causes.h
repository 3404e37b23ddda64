// Every cause that a finding can have, with what `gradparity explain` says of it.
#pragma once

#include <string_view>
#include <vector>

#include "harness/core/text.h"

namespace gradparity::diagnose {

struct Cause {
  std::string name;
  std::string evidence;
  std::string help;                          // one line, for a finding
  std::string pytorch, megatron, deepspeed;  // the usual mistakes
  std::string next;                          // what to try
};

const std::vector<Cause>& causes();
Strings cause_names();

// Throws InputError with the nearest name.
const Cause& cause_named(std::string_view name);

}  // namespace gradparity::diagnose
