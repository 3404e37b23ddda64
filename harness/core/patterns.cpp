#include "harness/core/patterns.h"

#include <algorithm>

namespace gradparity::inline core {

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
