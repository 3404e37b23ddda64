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

// Adds the field, unless its value is unset, empty or false. An enum is written by its name.
template <class T>
void put_if_set(Json& object, const char* key, const T& value) {
  if constexpr (std::is_enum_v<T>) {
    object[key] = name_of(value);
  } else if constexpr (requires { name_of(*value); }) {
    if (value) object[key] = name_of(*value);
  } else if constexpr (requires { value.has_value(); }) {
    if (value) object[key] = *value;
  } else if (Json(value) != Json(T{})) {
    object[key] = value;
  }
}

}  // namespace gradparity::inline core
