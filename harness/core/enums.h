// Enums whose values are spelt in files and messages as they are in the code.
#pragma once

#include <algorithm>
#include <optional>

#include "harness/core/text.h"

// Defines the enum, and `names_of(Enum)`, which lists the names of its values in order.
#define GRADPARITY_ENUM(Enum, ...)                                   \
  enum class Enum : std::uint8_t { __VA_ARGS__ };                    \
  inline const Strings& names_of(Enum) {                             \
    static const Strings kNames = split(squeeze(#__VA_ARGS__), ','); \
    return kNames;                                                   \
  }

namespace gradparity::inline core {

template <class Enum>
concept HasNames = requires(Enum value) { names_of(value); };

const std::string& name_of(HasNames auto value) { return names_of(value).at(static_cast<std::size_t>(value)); }

template <HasNames Enum>
std::optional<Enum> value_named(std::string_view name) {
  const Strings& names = names_of(Enum{});
  const auto found = std::ranges::find(names, name);
  return found == names.end() ? std::nullopt : std::optional(static_cast<Enum>(found - names.begin()));
}

}  // namespace gradparity::inline core
