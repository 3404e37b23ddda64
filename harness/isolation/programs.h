// What must be known of a program before the job runs it.
#pragma once

#include <functional>
#include <optional>

#include "harness/core/text.h"

namespace gradparity::isolation {

// If the program hands its work to a daemon or another machine, which no view covers: the reason and a remedy.
std::optional<std::string> why_out_of_reach(std::string_view name, const std::function<Strings()>& arguments);

// The interpreter of a script, and its argument if it has one. Empty for another kind of file.
Strings interpreter_of(const std::string& file);

}  // namespace gradparity::isolation
