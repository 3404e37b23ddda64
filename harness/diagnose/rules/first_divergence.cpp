// The first module that differs, in the forward or the backward pass.

#include <algorithm>

#include "harness/diagnose/rules/rule.h"

namespace gradparity::diagnose::rules {
namespace {

// The innermost module that is given the right gradient and passes on the wrong one that `first` then holds.
const Comparison* spoiled_input(const Selection& tensors, const Comparison& first) {
  const auto matches = [&](const std::string& key) {
    return std::ranges::any_of(tensors, [&](const Comparison* tensor) { return tensor->key == key && tensor->ok; });
  };
  if (first.kind() == Kind::input_grad) return matches(sibling(Kind::activation_grad, first.key)) ? &first : nullptr;
  const Comparison* found = nullptr;
  for (const Comparison* tensor : failing(tensors)) {
    if (tensor->kind() != Kind::input_grad || !matches(sibling(Kind::activation_grad, tensor->key))) continue;
    // A module around the first is no closer to the fault.
    if (capture::name_in(first.key).starts_with(capture::name_in(tensor->key) + ".")) continue;
    if (std::abs(tensor->distance - first.distance) > first.allowed) continue;
    if (found == nullptr || tensor->key.starts_with(found->key + ".")) found = tensor;
  }
  return found;
}

}  // namespace

Answer forward_divergence(const Question& asked) {
  if (asked.suspects.empty()) return std::nullopt;
  const Comparison& first = *asked.suspects[0];
  Finding finding{.cause = Cause::forward_divergence, .tensors = {first.key}, .module = capture::name_in(first.key)};
  finding.message = fmt::format("the output of {} is the first that differs", *finding.module);
  const std::ptrdiff_t before = std::ranges::find(asked.tensors, &first) - asked.tensors.begin();
  finding.notes.push_back(
      fmt::format("{}; {} before it", against_bound(first), with_verb(before, "output", "matches", "match")));
  finding.evidence = {{"error", first.error()}, {"bound", first.bound()}};
  return finding;
}

// After a forward pass that matches.
Answer backward_divergence(const Question& asked) {
  const Selection& suspects = asked.suspects;
  if (suspects.empty()) return std::nullopt;
  const Comparison* input = spoiled_input(asked.tensors, *suspects[0]);
  const Comparison& first = input != nullptr ? *input : *suspects[0];
  Finding finding{.cause = Cause::backward_divergence, .tensors = {first.key}, .module = capture::name_in(first.key)};
  finding.message = fmt::format("the gradient of the {} of {} is the first that differs",
                                first.kind() == Kind::input_grad ? "input" : "output", *finding.module);
  finding.notes.push_back(against_bound(first));
  const auto place = std::ranges::find(asked.tensors, &first);
  if (input != nullptr) {
    finding.notes.emplace_back("the gradient of its output matches");
    finding.help = "look at this module's backward pass: its collectives, and any recomputation";
  } else if (place != asked.tensors.begin()) {
    finding.notes.push_back("the last that matches is " + (*std::prev(place))->key);
  }
  finding.evidence = {{"error", first.error()}, {"bound", first.bound()}};
  return finding;
}

}  // namespace gradparity::diagnose::rules
