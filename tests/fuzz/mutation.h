// Changes that leave a JSON document well-formed, so that it gets past the parser.
#pragma once

#include <cstdint>
#include <random>

#include "harness/core/json.h"

extern "C" std::size_t LLVMFuzzerMutate(std::uint8_t* data, std::size_t size, std::size_t most);

namespace gradparity {

inline Json& any_part(Json& json, std::minstd_rand& random) {
  if (!json.is_structured() || json.empty() || random() % 8 == 0) return json;
  return any_part(*std::next(json.begin(), random() % json.size()), random);
}

// Sets an object's field, drops or repeats an item of a list, or replaces the part.
inline void change(Json& part, const std::string& field, const Json& value, std::minstd_rand& random) {
  if (part.is_object()) {
    part[field] = value;
  } else if (part.is_array() && !part.empty() && random() % 2 == 0) {
    const std::size_t i = random() % part.size();
    random() % 2 == 0 ? part.erase(i) : part.push_back(Json(part[i]));
  } else {
    part = value;
  }
}

}  // namespace gradparity
