// Parsing JSON with limits, and with errors that give the place.
#pragma once

#include <nlohmann/json.hpp>
#include <string>
#include <string_view>

namespace gradparity::inline core {

using Json = nlohmann::json;

constexpr int kMostNesting = 64;

// For JSON that programs write. `source` names it in the InputError. Python's bare Infinity, -Infinity and NaN are
// read as strings.
Json parse_json(std::string_view text, const std::string& source);

// For JSON that people write: it may have comments and a byte-order mark, and be UTF-16. A repeated key is refused.
Json parse_written_json(std::string_view text, const std::string& source);

// One line of JSON. Broken UTF-8 becomes U+FFFD.
std::string dump(const Json& value);

}  // namespace gradparity::inline core
