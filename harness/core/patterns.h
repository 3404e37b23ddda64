// A list of patterns that is searched many times. Captures list thousands of plain names, which are looked up.
#pragma once

#include <map>

#include "harness/core/text.h"

namespace gradparity::inline core {

class PatternIndex {
 public:
  PatternIndex() = default;
  explicit PatternIndex(const Strings& patterns);

  void add(const std::string& pattern);
  bool empty() const { return count_ == 0; }

  // As `matches_any`.
  bool matches(std::string_view text) const;

  // The places, in order, of the patterns that `covers` holds for.
  std::vector<std::size_t> covering(std::string_view name) const;

 private:
  std::map<std::string, std::vector<std::size_t>, std::less<>> plain_, wild_;
  std::size_t count_ = 0;
};

}  // namespace gradparity::inline core
