#include <algorithm>
#include <cctype>
#include <fmt/ranges.h>
#include <map>
#include <set>

#include "harness/core/text.h"
#include "harness/report/summary.h"

namespace gradparity::report {
namespace {

// Each part keeps the dot or slash before it, so that joining them gives the name back.
Strings parts_of(const std::string& name) {
  constexpr std::size_t kMostParts = 16;
  Strings parts(1);
  for (char letter : name) {
    if ((letter == '.' || letter == '/') && parts.size() < kMostParts) parts.emplace_back();
    parts.back() += letter;
  }
  return parts;
}

bool is_number(const std::string& part) {
  return part.size() > 1 && part.size() < 10 && (part[1] != '0' || part.size() == 2) &&
         std::all_of(part.begin() + 1, part.end(), [](unsigned char c) { return std::isdigit(c) != 0; });
}

// What names must share to be merged at this position: everything but that part's text.
Strings context(Strings parts, std::size_t at) {
  parts[at].resize(1);
  return parts;
}

std::string merge_numbers(const Strings& parts, bool every_one) {
  std::set<int> numbers;
  for (const std::string& part : parts) numbers.insert(std::stoi(part.substr(1)));
  if (every_one && *numbers.rbegin() + 1 == numbers.size()) return "*";
  Strings ranges;
  for (int first : numbers) {
    if (numbers.contains(first - 1)) continue;
    int last = first;
    while (numbers.contains(last + 1)) ++last;
    ranges.push_back(first == last ? std::to_string(first) : fmt::format("{}-{}", first, last));
  }
  return fmt::format("{{{}}}", fmt::join(ranges, ","));
}

std::string merge_words(Strings parts) {
  const std::size_t underscore = parts[0].rfind('_');
  std::string suffix = underscore == std::string::npos ? "" : parts[0].substr(underscore);
  if (!std::ranges::all_of(parts, [&](const std::string& part) { return part.ends_with(suffix); })) suffix.clear();
  for (std::string& part : parts) part = part.substr(1, part.size() - 1 - suffix.size());
  return fmt::format("{{{}}}{}", fmt::join(parts, ","), suffix);
}

// Merges the names that differ only in the part at `at`, where those parts are numbers, or else a few words.
void merge_at(std::vector<Strings>& names, std::size_t at, bool numbers, const std::vector<Strings>& others) {
  constexpr std::size_t kMostWords = 8;
  const auto takes_part = [&](const Strings& name) {
    return at < name.size() && name[at].find_first_of("*{") == std::string::npos && is_number(name[at]) == numbers;
  };
  std::map<Strings, Strings> groups;
  for (const Strings& name : names) {
    if (takes_part(name)) groups[context(name, at)].push_back(name[at]);
  }
  std::set<Strings> incomplete, done;
  for (const Strings& other : others) {
    if (takes_part(other)) incomplete.insert(context(other, at));
  }
  std::vector<Strings> merged;
  for (Strings& name : names) {
    if (takes_part(name)) {
      const Strings shared = context(name, at);
      const Strings& parts = groups[shared];
      if (parts.size() > 1 && (numbers || parts.size() <= kMostWords)) {
        if (!done.insert(shared).second) continue;
        name[at] = shared[at] + (numbers ? merge_numbers(parts, !incomplete.contains(shared)) : merge_words(parts));
      }
    }
    merged.push_back(std::move(name));
  }
  names = std::move(merged);
}

}  // namespace

Strings abbreviate(const Strings& names, const Strings& all) {
  std::set<std::string> seen;
  std::vector<Strings> parts, others;
  std::size_t longest = 0;
  for (const std::string& name : names) {
    if (seen.insert(name).second) longest = std::max(longest, parts.emplace_back(parts_of(name)).size());
  }
  for (const std::string& name : all) {
    if (seen.insert(name).second) others.push_back(parts_of(name));
  }
  for (std::size_t at = 1; at < longest; ++at) {
    merge_at(parts, at, true, others);
    // The others must be spelt as the abbreviated names are, for the next number to find them.
    for (Strings& other : others) {
      if (at < other.size() && is_number(other[at])) other[at].replace(1, std::string::npos, "*");
    }
  }
  for (std::size_t at = longest; at-- > 1;) merge_at(parts, at, false, {});
  Strings patterns;
  for (const Strings& name : parts) patterns.push_back(fmt::format("{}", fmt::join(name, "")));
  return patterns;
}

}  // namespace gradparity::report
