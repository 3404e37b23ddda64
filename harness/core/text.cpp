#include "harness/core/text.h"

#include <algorithm>
#include <array>
#include <cctype>
#include <clocale>
#include <cmath>
#include <fmt/format.h>
#include <fmt/ranges.h>
#include <fnmatch.h>
#include <utf8.h>

namespace gradparity::inline core {
namespace {

constexpr std::u32string_view kBidiControls =
    U"\u061c\u200e\u200f\u202a\u202b\u202c\u202d\u202e\u2066\u2067\u2068\u2069";

// Neither a control character, nor one of the two that XML forbids.
bool is_printable(char32_t code) {
  return code >= 0x20 && (code < 0x7f || code >= 0xa0) && code != 0xfffe && code != 0xffff &&
         kBidiControls.find(code) == std::u32string_view::npos;
}

// A NUL would end the string early, so it becomes a byte that UTF-8 never holds.
std::string c_string(std::string_view text) {
  std::string copy(text);
  std::ranges::replace(copy, '\0', '\xff');
  return copy;
}

}  // namespace

bool matches(std::string_view pattern, std::string_view text) {
  // Captures list thousands of plain names as patterns.
  if (pattern.find('*') == std::string_view::npos && pattern.find('?') == std::string_view::npos) {
    return pattern == text;
  }
  // Names such as "heads[0]" hold brackets, so ours are literal.
  std::string glob = c_string(pattern);
  for (std::size_t at = 0; (at = glob.find('[', at)) != std::string::npos; at += 3) glob.replace(at, 1, "[[]");
  const std::string name = c_string(text);
  // A program that links us may have set a locale, which would change what ? takes.
  static const locale_t kPlain = newlocale(LC_ALL_MASK, "C", nullptr);
  const locale_t previous = uselocale(kPlain);
  const bool fits = fnmatch(glob.c_str(), name.c_str(), FNM_NOESCAPE) == 0;
  uselocale(previous);
  return fits;
}

bool matches_any(const Strings& patterns, std::string_view text) {
  return std::ranges::any_of(patterns, [&](const std::string& pattern) { return matches(pattern, text); });
}

bool covers(std::string_view pattern, std::string_view name) {
  return matches(pattern, name) || matches(std::string(pattern) + ".*", name);
}

bool covers_any(const Strings& patterns, std::string_view name) {
  return std::ranges::any_of(patterns, [&](const std::string& pattern) { return covers(pattern, name); });
}

Strings split(std::string_view text, char separator) {
  Strings parts(1);
  for (char letter : text) letter == separator ? void(parts.emplace_back()) : parts.back().push_back(letter);
  return parts;
}

std::string squeeze(std::string_view text) {
  std::string kept;
  for (std::size_t i = 0; i < text.size(); ++i) {
    const auto letter = static_cast<unsigned char>(text[i]);
    if (text.substr(i).starts_with("\u00a0")) {
      ++i;
    } else if (std::isspace(letter) == 0) {
      kept += static_cast<char>(std::tolower(letter));
    }
  }
  return kept;
}

std::optional<Character> first_character(std::string_view text) {
  constexpr std::size_t kLongest = 4;
  text = text.substr(0, kLongest);
  auto end = text.begin();
  if (utf8::find_invalid(text.begin(), text.end()) == text.begin()) return std::nullopt;
  const char32_t code = utf8::next(end, text.end());
  return Character{code, static_cast<std::size_t>(end - text.begin())};
}

std::string escape_bidi_controls(std::string_view json) {
  std::string text;
  for (Character next; !json.empty(); json.remove_prefix(next.bytes)) {
    next = static_cast<unsigned char>(json[0]) < 0x80 ? Character{} : first_character(json).value_or(Character{});
    if (next.bytes == 1 || kBidiControls.find(next.code) == std::u32string_view::npos) {
      text += json.substr(0, next.bytes);
    } else {
      text += fmt::format("\\u{:04x}", static_cast<unsigned>(next.code));
    }
  }
  return text;
}

std::string printable(std::string_view text) {
  std::string shown;
  while (!text.empty()) {
    const auto character = first_character(text);
    const bool safe = character && is_printable(character->code);
    shown += safe ? std::string(text.substr(0, character->bytes))
                  : fmt::format("\\x{:02x}", static_cast<unsigned char>(text[0]));
    text.remove_prefix(safe ? character->bytes : 1);
  }
  return shown;
}

std::string without_trace(std::string_view message) {
  return std::string(message.substr(0, std::min(message.find("\nException raised from"), message.find("\nframe #"))));
}

std::string shell_quote(std::string_view argument) {
  const auto plain = [](unsigned char c) {
    return std::isalnum(c) != 0 || std::string_view("_-+=,./:@%").find(static_cast<char>(c)) != std::string_view::npos;
  };
  if (!argument.empty() && std::ranges::all_of(argument, plain)) return std::string(argument);
  std::string quoted = "'";
  for (char letter : argument) quoted += letter == '\'' ? "'\\''" : std::string(1, letter);
  return quoted + "'";
}

std::string counted(std::int64_t count, std::string_view noun) {
  return fmt::format("{} {}{}", count, noun, count == 1 ? "" : "s");
}

std::string scientific(double value) {
  if (value == 0 || !std::isfinite(value)) return fmt::format("{}", value);
  const std::string text = fmt::format("{:.1e}", value);
  const std::size_t e = text.find('e');
  return fmt::format("{}e{}", text.substr(0, e), std::stoi(text.substr(e + 1)));
}

std::string in_bytes(double bytes) {
  constexpr std::array kUnits{"B", "KiB", "MiB", "GiB", "TiB", "PiB"};
  std::size_t unit = 0;
  for (; bytes >= 1024 && unit + 1 < kUnits.size(); ++unit) bytes /= 1024;
  return fmt::format("{:.{}f} {}", bytes, unit == 0 ? 0 : 1, kUnits.at(unit));
}

std::string list_ranks(const std::vector<int>& ranks) {
  constexpr std::size_t kMostRuns = 8;
  Strings runs;
  for (std::size_t first = 0, last = 0; first < ranks.size(); first = ++last) {
    if (runs.size() == kMostRuns) {
      runs.push_back(fmt::format("and {} more", ranks.size() - first));
      break;
    }
    while (last + 1 < ranks.size() && ranks[last + 1] == ranks[last] + 1) ++last;
    runs.push_back(first == last ? std::to_string(ranks[first]) : fmt::format("{}-{}", ranks[first], ranks[last]));
  }
  return fmt::format("rank{} {}", ranks.size() == 1 ? "" : "s", fmt::join(runs, ", "));
}

std::string in_words(const Strings& items, const std::string& conjunction, std::size_t most) {
  if (items.size() < 2) return items.empty() ? "" : items[0];
  const bool cut = items.size() > most;
  const auto end = cut ? items.begin() + most : items.end() - 1;
  return fmt::format("{} {} {}", fmt::join(items.begin(), end, ", "), conjunction,
                     cut ? fmt::format("{} more", items.size() - most) : items.back());
}

std::string list_steps(const std::vector<std::int64_t>& steps) {
  if (steps.size() <= 1) return steps.empty() ? "none" : "step " + std::to_string(steps[0]);
  Strings numbers;
  for (const std::int64_t step : steps) numbers.push_back(std::to_string(step));
  const bool has_gaps = steps.back() - steps.front() >= std::ssize(steps);
  return "steps " + (has_gaps ? in_words(numbers) : numbers.front() + " to " + numbers.back());
}

PatternIndex::PatternIndex(const Strings& patterns) {
  for (const std::string& pattern : patterns) add(pattern);
}

void PatternIndex::add(const std::string& pattern) {
  (pattern.find_first_of("*?") == std::string::npos ? plain_ : wild_)[pattern].push_back(count_++);
}

bool PatternIndex::matches(std::string_view text) const {
  return plain_.contains(text) ||
         std::ranges::any_of(wild_, [&](const auto& item) { return core::matches(item.first, text); });
}

std::vector<std::size_t> PatternIndex::covering(std::string_view name) const {
  std::vector<std::size_t> places;
  for (std::size_t end = 0; end <= name.size(); ++end) {
    const auto found = end == name.size() || name[end] == '.' ? plain_.find(name.substr(0, end)) : plain_.end();
    if (found != plain_.end()) places.insert(places.end(), found->second.begin(), found->second.end());
  }
  for (const auto& [pattern, own] : wild_) {
    if (covers(pattern, name)) places.insert(places.end(), own.begin(), own.end());
  }
  std::ranges::sort(places);
  return places;
}

}  // namespace gradparity::inline core
