// A real difference that no rule fits: its place and its numbers, and no guess.

#include "harness/diagnose/evidence/balance.h"
#include "harness/diagnose/rules/rule.h"

namespace gradparity::diagnose::rules {
namespace {

// Empty where the cause's own help fits, which is to record modules.
std::string next_step(const Evidence& evidence, Stage stage, const Comparison& worst) {
  if (stage == Stage::state)
    return "these differed before this step began; look at what changes them between the steps";
  if (stage == Stage::clipping) return "look at what changes the gradients between the clip and the optimizer's step";
  const Activations& forward = evidence.forward;
  if (!forward.in_order || forward.tensors.empty() || !failing(forward.tensors).empty()) return "";
  if (worst.distance <= margin::kNearBound * worst.allowed && evidence.compute != DType::fp64)
    return "every captured module output matches, and the error is near its bound; repeat both runs in fp64 to tell "
           "logic from rounding";
  return fmt::format(
      "every captured module output matches; record the modules {} to find the first that differs",
      stage == Stage::loss ? "that follow them, and the model's own output," : "that hold these tensors");
}

// A loss that nobody logged is taken at the gradients' final scale, and so has any factor that they were given later.
bool follows_gradients(const Evidence& evidence, const Comparison& loss) {
  if (!evidence.candidate().first().found_loss || failing(evidence.gradients).empty()) return false;
  const double as_computed = *evidence.loss.combined / late_factor(evidence.balances.candidate);
  return std::abs(as_computed - *evidence.loss.expected) <= loss.allowed;
}

}  // namespace

Answer unexplained(const Question& asked) {
  const Evidence& evidence = asked.evidence;
  const Selection& suspects = asked.suspects;
  if (suspects.empty()) return std::nullopt;
  const Comparison& worst = worst_of(suspects);
  if (worst.kind() == Kind::loss && follows_gradients(evidence, worst)) return std::nullopt;
  Finding finding{.cause = Cause::unexplained,
                  .tensors = keys_of(suspects),
                  .rank = lone_rank(suspects, evidence.candidate()),
                  .evidence = {{"error", worst.error()}, {"bound", worst.bound()}}};
  if (worst.kind() == Kind::loss) {
    finding.message = fmt::format("the loss is {:.7g}, and the reference's is {:.7g}", *evidence.loss.combined,
                                  *evidence.loss.expected);
  } else {
    finding.message = with_verb(suspects.size(), "tensor", "differs", "differ") + " in a way that no rule fits";
  }
  finding.notes.push_back(name_furthest(worst));
  if (worst.distance <= worst.allowed && worst.replicas_agree() && worst.failing_ranks().empty()) {
    finding.notes.push_back(fmt::format("one element is off by at least {} of the largest", scientific(worst.peak)));
  }
  if (const AxisNames axes = disagreeing_axes(*worst.tensor, evidence.candidate(), worst.allowed_spread);
      !axes.empty()) {
    finding.axis = axes[0];
    finding.notes.push_back(fmt::format(
        "its replicas differ along {}, and neither their sum nor their mean is the reference", name_axes(axes)));
  }
  finding.help = next_step(evidence, asked.stage, worst);
  return finding;
}

}  // namespace gradparity::diagnose::rules
