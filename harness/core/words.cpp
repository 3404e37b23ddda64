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

std::string list_steps(const std::vector<std::int64_t>& steps) {
  if (steps.size() <= 1) return steps.empty() ? "none" : "step " + std::to_string(steps[0]);
  Strings numbers;
  for (const std::int64_t step : steps) numbers.push_back(std::to_string(step));
  const bool has_gaps = steps.back() - steps.front() >= std::ssize(steps);
  return "steps " + (has_gaps ? in_words(numbers) : numbers.front() + " to " + numbers.back());
}

}  // namespace gradparity::inline core
