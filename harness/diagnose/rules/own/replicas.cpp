#include <fmt/format.h>

#include "harness/diagnose/rules/rule.h"

namespace gradparity::diagnose::rules::own {
namespace {

Answer first_non_finite_in(const Anomalies& anomalies) {
  for (const auto& [key, tensor, norm] : anomalies.non_finite) {
    const Kind kind = capture::kind(key);
    const Values first = tensor->copy();
    Answer found = first_non_finite(key, *tensor, capture::may_be_masked(kind) ? &first : nullptr);
    if (!found) continue;
    found->stage = stage_of(kind);
    return found;
  }
  return std::nullopt;
}

// Nothing shows what the replicas should have held, so the cause is known only where nothing came before.
Answer disagreement_in(const Anomalies& anomalies, const Step& step) {
  const auto& [non_finite, stage, axis, keys] = anomalies;
  if (keys.empty()) return std::nullopt;
  Finding finding{.cause = Cause::unexplained, .tensors = keys, .axis = axis, .stage = stage};
  finding.message = fmt::format("the replicas of {} disagree along axis {}", counted(keys.size(), "tensor"), axis);
  if (stage == Stage::state && step.number() == 0) {
    finding.cause = Cause::initial_state;
  } else if (stage == Stage::data) {
    finding.cause = Cause::data_mismatch;
    finding.message = fmt::format("the ranks of axis {} should share a batch, but have different ones", axis);
  } else {
    finding.help = "look for a missing sync, or for code that only some ranks run, in this step or an earlier one";
  }
  return finding;
}

}  // namespace

Answer non_finite(const Question& asked) { return first_non_finite_in(asked.replicas.faults); }

Answer disagreeing_replicas(const Question& asked) { return disagreement_in(asked.replicas.faults, asked.step()); }

Answer diverging_update(const Question& asked) {
  const auto& [non_finite, stage, axis, keys] = asked.replicas.faults;
  if (keys.empty() || stage != Stage::update || !asked.replicas.same_update_inputs) return std::nullopt;
  return Finding{
      .cause = Cause::wrong_update,
      .tensors = keys,
      .axis = axis,
      .message = fmt::format("the replicas of {} were updated differently along axis {}, from the same gradients",
                             counted(keys.size(), "parameter"), axis),
      .help = "look for what the optimizer has of its own on each rank: its settings, its state, or random numbers"};
}

std::vector<Finding> findings_for(const Anomalies& anomalies, const Step& step) {
  std::vector<Finding> findings;
  for (const Answer& answer : {first_non_finite_in(anomalies), disagreement_in(anomalies, step)}) {
    if (answer) findings.push_back(*answer);
  }
  return findings;
}

}  // namespace gradparity::diagnose::rules::own
