#include "harness/core/unicode.h"

#include <cstring>
#include <fmt/format.h>
#include <unistd.h>
#include <utf8.h>

namespace gradparity::inline core {

std::optional<Character> first_character(std::string_view text) {
  constexpr std::size_t kLongest = 4;
  text = text.substr(0, kLongest);
  auto end = text.begin();
  if (utf8::find_invalid(text.begin(), text.end()) == text.begin()) return std::nullopt;
  const char32_t code = utf8::next(end, text.end());
  return Character{code, static_cast<std::size_t>(end - text.begin())};
}

bool is_bidi_control(char32_t code) {
  return code == 0x061c || code == 0x200e || code == 0x200f || (code >= 0x202a && code <= 0x202e) ||
         (code >= 0x2066 && code <= 0x2069);
}

std::string escape_bidi_controls(std::string_view json) {
  std::string text;
  while (!json.empty()) {
    const bool ascii = static_cast<unsigned char>(json[0]) < 0x80;
    const Character next = ascii ? Character{} : first_character(json).value_or(Character{});
    if (is_bidi_control(next.code)) {
      text += fmt::format("\\u{:04x}", static_cast<unsigned>(next.code));
    } else {
      text += json.substr(0, next.bytes);
    }
    json.remove_prefix(next.bytes);
  }
  return text;
}

std::optional<std::string> from_utf16(std::string_view bytes, std::endian order) {
  std::u16string units(bytes.size() / 2, 0);
  if (order == std::endian::native) {
    std::memcpy(units.data(), bytes.data(), 2 * units.size());
  } else {
    swab(bytes.data(), units.data(), 2 * std::ssize(units));
  }
  try {
    return utf8::utf16to8(units);
  } catch (const utf8::exception&) {
    return std::nullopt;
  }
}

}  // namespace gradparity::inline core
