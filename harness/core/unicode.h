// Decoding UTF-8 and UTF-16.
#pragma once

#include <bit>
#include <optional>
#include <string>
#include <string_view>

namespace gradparity::inline core {

struct Character {
  char32_t code = 0;
  std::size_t bytes = 1;
};

// The character that starts `text`, unless that is empty or starts with broken UTF-8.
std::optional<Character> first_character(std::string_view text);

// Whether it is one of the invisible characters that change the order in which the text around them is shown.
bool is_bidi_control(char32_t code);

// JSON text with the same value, in which those characters are escapes.
std::string escape_bidi_controls(std::string_view json);

// The same text in UTF-8, unless it holds half of a surrogate pair. An odd last byte, as from a line end that a shell
// appended, is dropped.
std::optional<std::string> from_utf16(std::string_view bytes, std::endian order);

}  // namespace gradparity::inline core
