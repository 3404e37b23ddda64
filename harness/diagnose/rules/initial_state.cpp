// Weights, buffers or optimizer state differ before the first captured step.

#include "harness/diagnose/rules/rule.h"

namespace gradparity::diagnose::rules {

Answer initial_state(const Question& asked) {
  const Evidence& evidence = asked.evidence;
  const Selection& suspects = asked.suspects;
  if (suspects.empty() || evidence.history.steps > 0) return std::nullopt;
  const Comparison& worst = worst_of(suspects);
  Finding finding{.cause = Cause::initial_state, .tensors = keys_of(suspects)};
  finding.message = with_verb(suspects.size(), "tensor", "differs", "differ");
  const auto split = std::ranges::find_if_not(suspects, &Comparison::replicas_agree);
  const AxisNames axes = split == suspects.end()
                             ? AxisNames{}
                             : disagreeing_axes(*(*split)->tensor, evidence.candidate(), (*split)->allowed_spread);
  if (axes.empty()) {
    finding.message += " from the reference before the first step";
  } else {
    finding.axis = axes[0];
    finding.message += fmt::format(" between the replicas of {} before the first step", name_axes(axes));
  }
  finding.notes.push_back(name_furthest(worst));
  if (evidence.step() > 0) {
    finding.notes.push_back(
        fmt::format("the captures start at step {}, and rounding in the steps before does not explain this much; "
                    "record from step 0",
                    evidence.step()));
  }
  finding.evidence = {{"error", worst.error()}, {"bound", worst.bound()}};
  return finding;
}

}  // namespace gradparity::diagnose::rules
