#include "harness/core/words.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

namespace gradparity::inline core {

std::string in_words(const Strings& items, const std::string& conjunction, std::size_t most) {
  if (items.size() < 2) return items.empty() ? "" : items[0];
  const bool cut = items.size() > most;
  const auto end = cut ? items.begin() + most : items.end() - 1;
  return fmt::format("{} {} {}", fmt::join(items.begin(), end, ", "), conjunction,
                     cut ? fmt::format("{} more", items.size() - most) : items.back());
}

}  // namespace gradparity::inline core
