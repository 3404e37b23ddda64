// The gradients are right, but the weights move differently.

#include "harness/diagnose/rules/rule.h"

namespace gradparity::diagnose::rules {

Answer wrong_update(const Question& asked) {
  const Evidence& evidence = asked.evidence;
  const Selection& suspects = asked.suspects;
  if (suspects.empty()) return std::nullopt;
  const Comparison& worst = worst_of(suspects);
  Finding finding{.cause = "wrong_update",
                  .tensors = keys_of(suspects),
                  .rank = lone_rank(suspects, evidence.candidate()),
                  .evidence = {{"error", worst.error()}, {"bound", worst.bound()}}};
  finding.message = counted(suspects.size(), "parameter") + " moved differently, from gradients that match";
  if (worst.distance > worst.allowed) {
    finding.notes.push_back(
        fmt::format("the furthest is {} ({}); along the reference's move it went {:.4g} times as far", worst.key,
                    against_bound(worst), worst.direct.fit()));
  } else if (!worst.failing_ranks().empty()) {
    finding.notes.push_back(fmt::format("the furthest is {} ({})", worst.key, against_bound(worst)));
  } else {
    finding.notes.push_back(fmt::format("an element of {} moved far further than any of the reference's", worst.key));
  }
  if (const AxisNames axes = disagreeing_axes(*worst.tensor, evidence.candidate(), worst.allowed); !axes.empty()) {
    finding.axis = axes[0];
    finding.notes.push_back(fmt::format("the replicas of {} have come apart", name_axes(axes)));
  }
  return finding;
}

}  // namespace gradparity::diagnose::rules
