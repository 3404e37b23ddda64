#include "harness/core/json.h"

#include <algorithm>
#include <cctype>
#include <cstring>
#include <optional>
#include <set>
#include <unistd.h>
#include <utf8.h>

#include "harness/core/error.h"

namespace gradparity::inline core {
namespace {

// Where the string that opens at `i` closes.
std::size_t closing_quote(std::string_view text, std::size_t i) {
  for (++i; i < text.size() && text[i] != '"'; ++i) i += text[i] == '\\' ? 1 : 0;
  return i;
}

// The last character of the comment that opens at `i`.
std::size_t end_of_comment(std::string_view text, std::size_t i) {
  const bool block = text[i + 1] == '*';
  return std::min(block ? text.find("*/", i + 2) : text.find_first_of("\r\n", i), text.size()) + (block ? 1 : 0);
}

// Where the comma stands, if a bracket at `error` closes right after one.
std::optional<std::size_t> trailing_comma(std::string_view text, std::size_t error) {
  if (error >= text.size() || (text[error] != '}' && text[error] != ']')) return std::nullopt;
  std::size_t last = error;
  for (std::size_t i = 0; i < error; ++i) {
    if (text[i] == '/') {
      i = end_of_comment(text, i);
    } else if (std::isspace(static_cast<unsigned char>(text[i])) == 0) {
      last = i;
      if (text[i] == '"') i = closing_quote(text, i);
    }
  }
  return text[last] == ',' ? std::optional(last) : std::nullopt;
}

std::string place_of(std::string_view text, std::size_t at) {
  const std::string_view before = text.substr(0, at);
  return fmt::format("line {}, column {}", std::ranges::count(before, '\n') + 1, before.size() - before.rfind('\n'));
}

std::string quote_non_finite(std::string_view text) {
  std::string quoted;
  while (!text.empty()) {
    std::size_t length = text[0] == '"' ? std::min(closing_quote(text, 0) + 1, text.size()) : 1;
    std::string_view quote;
    for (std::string_view word : {"Infinity", "-Infinity", "NaN"}) {
      if (text.starts_with(word)) std::tie(length, quote) = std::pair(word.size(), "\"");
    }
    quoted.append(quote).append(text.substr(0, length)).append(quote);
    text.remove_prefix(length);
  }
  return quoted;
}

// Counts brackets before the parser allocates anything for them.
void check_nesting(std::string_view text, const std::string& source) {
  int depth = 0;
  for (std::size_t i = 0; i < text.size(); ++i) {
    const char letter = text[i];
    if (letter == '"') {
      i = closing_quote(text, i);
    } else if (letter == '/' && i + 1 < text.size()) {
      i = end_of_comment(text, i);
    } else if (letter == ']' || letter == '}') {
      --depth;
    } else if ((letter == '[' || letter == '{') && ++depth > kMostNesting) {
      throw InputError("{}: JSON nested deeper than the limit of {}; check that it is the right file", source,
                       kMostNesting);
    }
  }
}

Json parse(std::string_view text, const std::string& source, const Json::parser_callback_t& watch, bool comments) {
  check_nesting(text, source);
  try {
    return Json::parse(text, watch, true, comments);
  } catch (const Json::parse_error& error) {
    const std::string_view before = text.substr(0, std::max<std::size_t>(error.byte, 1) - 1);
    const std::string_view what = error.what();
    if (const auto comma = trailing_comma(text, before.size())) {
      throw InputError("{}: {}: malformed JSON: a trailing comma before {}; remove the comma", source,
                       place_of(text, *comma), text[before.size()]);
    }
    throw InputError("{}: {}: malformed JSON: {}; correct the text there", source, place_of(text, before.size()),
                     what.substr(what.find(": ") + 2, 200));
  } catch (const Json::exception& error) {
    const std::string_view what = error.what();
    throw InputError("{}: malformed JSON: {}; correct that value", source, what.substr(what.find("] ") + 2, 200));
  }
}

// The text after the byte-order mark. An odd last byte, as from a line end that a shell appended, is dropped.
std::string from_utf16(std::string_view bytes, const std::string& source) {
  std::u16string units(bytes.size() / 2, 0);
  std::memcpy(units.data(), bytes.data(), 2 * units.size());
  if (units[0] != u'\ufeff') swab(bytes.data(), units.data(), 2 * std::ssize(units));
  try {
    return utf8::utf16to8(units.substr(1));
  } catch (const utf8::exception&) {
    throw InputError("{}: broken UTF-16: it holds half of a character; save it again as UTF-8", source);
  }
}

}  // namespace

Json parse_json(std::string_view text, const std::string& source) {
  const bool plain = text.find("Infinity") == std::string_view::npos && text.find("NaN") == std::string_view::npos;
  return plain ? parse(text, source, nullptr, false) : parse(quote_non_finite(text), source, nullptr, false);
}

Json parse_written_json(std::string_view text, const std::string& source) {
  // Windows PowerShell's redirection writes UTF-16.
  if (text.starts_with("\xff\xfe") || text.starts_with("\xfe\xff"))
    return parse_written_json(from_utf16(text, source), source);
  if (text.substr(0, 4).find('\0') != std::string_view::npos)
    throw InputError("{}: not UTF-8 text, as it starts with zero bytes; save it as UTF-8", source);
  std::vector<std::set<std::string>> open;
  const auto refuse_repeats = [&](int, Json::parse_event_t event, Json& value) {
    if (event == Json::parse_event_t::object_start) open.emplace_back();
    if (event == Json::parse_event_t::object_end) open.pop_back();
    if (event == Json::parse_event_t::key && !open.back().insert(value.get<std::string>()).second) {
      throw InputError("{}: the key {} is given twice in one object; keep one", source, dump(value));
    }
    return true;
  };
  return parse(text, source, refuse_repeats, true);
}

std::string dump(const Json& value) { return value.dump(-1, ' ', false, Json::error_handler_t::replace); }

}  // namespace gradparity::inline core
