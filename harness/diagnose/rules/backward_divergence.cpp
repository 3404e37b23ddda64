// The first module whose output or input gradient differs, after a forward pass that matches.

#include <algorithm>

#include "harness/diagnose/rules/rule.h"

namespace gradparity::diagnose::rules {

Answer backward_divergence(const Question& asked) {
  const Selection& suspects = asked.suspects;
  if (suspects.empty()) return std::nullopt;
  const Comparison& first = *suspects[0];
  Finding finding{.cause = "backward_divergence", .tensors = {first.key}, .module = capture::name_in(first.key)};
  finding.message = fmt::format("the gradient of the {} of {} is the first that differs",
                                first.kind() == Kind::input_grad ? "input" : "output", *finding.module);
  finding.notes.push_back(against_bound(first));
  const auto place = std::ranges::find(asked.tensors, &first);
  if (place != asked.tensors.begin()) finding.notes.push_back("the last that matches is " + (*std::prev(place))->key);
  finding.evidence = {{"error", first.error()}, {"bound", first.bound()}};
  return finding;
}

}  // namespace gradparity::diagnose::rules
