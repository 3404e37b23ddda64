#include "harness/diagnose/overrides.h"

#include <algorithm>

#include "harness/capture/key.h"
#include "harness/core/error.h"

namespace gradparity::diagnose {

bool fits(const std::string& pattern, const std::string& key) {
  return matches(pattern, key) || (pattern.find('/') == std::string::npos && matches(pattern, capture::name_in(key)));
}

Overrides::Overrides(std::vector<Override> list, const std::set<std::string>& keys) : list_(std::move(list)) {
  for (Override& item : list_) {
    item.matched = std::ranges::count_if(keys, [&](const std::string& key) { return fits(item.pattern, key); });
    if (item.matched > 0) continue;
    throw InputError("{} \"{}\" matches no key of either capture; {}", item.bound ? "--bound" : "--ignore",
                     item.pattern, suggest(item.pattern, {keys.begin(), keys.end()}));
  }
}

const Override* Overrides::find(const std::string& key) const {
  const auto found =
      std::find_if(list_.rbegin(), list_.rend(), [&](const Override& item) { return fits(item.pattern, key); });
  if (found != list_.rend()) return &*found;
  // What is computed from a gradient cannot be held to more than the gradient is.
  using enum capture::Kind;
  if (list_.empty() || (capture::kind(key) != clipped && capture::kind(key) != updated)) return nullptr;
  const Override* source = find(sibling(grad, key));
  return source != nullptr && !source->bound ? source : nullptr;
}

bool Overrides::ignores(const std::string& key) const {
  const Override* item = find(key);
  return item != nullptr && !item->bound;
}

std::optional<double> Overrides::bound(const std::string& key) const {
  const Override* item = find(key);
  return item != nullptr ? item->bound : std::nullopt;
}

}  // namespace gradparity::diagnose
