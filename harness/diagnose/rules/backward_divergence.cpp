// The first module whose output or input gradient differs, after a forward pass that matches.

#include "harness/diagnose/rules.h"
#include "harness/diagnose/wording.h"

namespace gradparity::diagnose::rules {

Answer backward_divergence(const Evidence& evidence, const Suspects& suspects) {
  if (suspects.empty()) return std::nullopt;
  const Comparison& first = *suspects[0];
  Finding finding{.cause = "backward_divergence", .tensors = {first.key}, .module = capture::name_in(first.key)};
  finding.message = fmt::format("the gradient of the {} of {} is the first that differs",
                                first.key.starts_with("input_grad/") ? "input" : "output", *finding.module);
  finding.notes.push_back(against_bound(first));
  if (&first != evidence.backward.data()) finding.notes.push_back("the last that matches is " + (&first - 1)->key);
  finding.evidence = {{"error", first.error()}, {"bound", first.bound()}};
  return finding;
}

}  // namespace gradparity::diagnose::rules
