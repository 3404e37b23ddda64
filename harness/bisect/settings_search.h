// The fewest settings of a user's own job that make it diverge.
#pragma once

#include "harness/bisect/reruns.h"

namespace gradparity::bisect {

struct Setting {
  std::string name;
  Strings values;  // the baseline's first
};

// Reads each NAME=A,B,... Throws InputError.
std::vector<Setting> parse_settings(const Strings& flags);

// `run` gets an object with every setting's value, the baseline first of all. The verdict is "fail" with the run that
// changes the fewest settings, and "pass" only if every combination ran and passed.
report::Report bisect_settings(const std::vector<Setting>& settings, const Runner& run, const Control& control);

}  // namespace gradparity::bisect
