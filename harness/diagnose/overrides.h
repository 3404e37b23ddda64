// The user's --bound and --ignore patterns.
#pragma once

#include <set>

#include "harness/diagnose/judgement.h"

namespace gradparity::diagnose {

// A pattern without a kind speaks of every kind of key with that name.
bool fits(const std::string& pattern, const std::string& key);

class Overrides {
 public:
  Overrides() = default;
  // Throws InputError for a pattern that fits none of `keys`.
  Overrides(std::vector<Override> list, const std::set<std::string>& keys);

  const std::vector<Override>& list() const { return list_; }
  bool ignores(const std::string& key) const;
  std::optional<double> bound(const std::string& key) const;

 private:
  const Override* find(const std::string& key) const;
  std::vector<Override> list_;
};

}  // namespace gradparity::diagnose
