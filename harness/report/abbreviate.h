// Many names as few words.
#pragma once

#include <string>

#include "harness/core/text.h"

namespace gradparity::report {

// Dotted names as patterns, in the order of their first names: "layers.*.attn.{q,k}_norm.weight". A number becomes *
// only where the names hold every layer from 0 that `all` has; some layers read "{0,3-5}".
Strings abbreviate(const Strings& names, const Strings& all = {});

// "a", "a and b", "a, b and c"; past `most` of them, "a, b and 7 more".
std::string in_words(const Strings& items, const std::string& conjunction = "and", std::size_t most = 12);

}  // namespace gradparity::report
