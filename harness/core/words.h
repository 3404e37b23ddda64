// Lists in a sentence.
#pragma once

#include "harness/core/text.h"

namespace gradparity::inline core {

// "a", "a and b", "a, b and c"; past `most` of them, "a, b and 7 more".
std::string in_words(const Strings& items, const std::string& conjunction = "and", std::size_t most = 12);

// "step 2", "steps 0 to 2", "steps 0, 50 and 100", or "none". They must rise.
std::string list_steps(const std::vector<std::int64_t>& steps);

}  // namespace gradparity::inline core
