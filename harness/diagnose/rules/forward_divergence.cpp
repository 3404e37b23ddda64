// The first module whose output differs.

#include <algorithm>

#include "harness/diagnose/rules/rule.h"

namespace gradparity::diagnose::rules {

Answer forward_divergence(const Question& asked) {
  const Selection& suspects = asked.suspects;
  if (suspects.empty()) return std::nullopt;
  const Comparison& first = *suspects[0];
  Finding finding{.cause = Cause::forward_divergence, .tensors = {first.key}, .module = capture::name_in(first.key)};
  finding.message = fmt::format("the output of {} is the first that differs", *finding.module);
  const std::ptrdiff_t before = std::ranges::find(asked.tensors, &first) - asked.tensors.begin();
  finding.notes.push_back(
      fmt::format("{}; {} before it", against_bound(first), with_verb(before, "output", "matches", "match")));
  finding.evidence = {{"error", first.error()}, {"bound", first.bound()}};
  return finding;
}

}  // namespace gradparity::diagnose::rules
