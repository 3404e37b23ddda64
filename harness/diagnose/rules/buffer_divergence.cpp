// A buffer that began as the reference's has left it: during this step, or since the first.

#include "harness/diagnose/rules/rule.h"

namespace gradparity::diagnose::rules {

Answer buffer_divergence(const Question& asked) {
  const Evidence& evidence = asked.evidence;
  Selection suspects = asked.stage == Stage::update ? failing(evidence.buffers) : asked.suspects;
  if (asked.stage == Stage::state) {
    const auto is_buffer = [](const Comparison* tensor) { return tensor->kind() == Kind::buffer; };
    if (evidence.history.steps == 0 || !std::ranges::all_of(suspects, is_buffer)) return std::nullopt;
  }
  if (suspects.empty()) return std::nullopt;
  const Comparison& worst = worst_of(suspects);
  Finding finding{.cause = Cause::buffer_divergence,
                  .tensors = keys_of(suspects),
                  .evidence = {{"error", worst.error()}, {"bound", worst.bound()}}};
  finding.message =
      fmt::format("{} from the reference's {}", with_verb(suspects.size(), key_of(Kind::buffer), "differs", "differ"),
                  asked.stage == Stage::update ? "after the step" : "before the step, and did not at first");
  finding.notes.push_back(name_furthest(worst));
  if (const AxisNames axes = disagreeing_axes(*worst.tensor, evidence.candidate(), worst.allowed_spread);
      !axes.empty()) {
    finding.axis = axes[0];
    finding.notes.push_back(fmt::format("the ranks of {} each have their own values", name_axes(axes)));
  }
  return finding;
}

}  // namespace gradparity::diagnose::rules
