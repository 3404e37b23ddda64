// The gradients are right, but the weights move differently.

#include "harness/diagnose/rules.h"
#include "harness/diagnose/wording.h"

namespace gradparity::diagnose::rules {

Answer wrong_update(const Evidence& evidence, const Suspects& suspects) {
  if (suspects.empty()) return std::nullopt;
  const Comparison& worst = worst_of(suspects);
  Finding finding{.cause = "wrong_update",
                  .tensors = keys_of(suspects),
                  .evidence = {{"error", worst.error()}, {"bound", worst.bound()}}};
  finding.message = counted(suspects.size(), "parameter") + " moved differently, from gradients that match";
  finding.notes.push_back(
      worst.distance > worst.allowed
          ? fmt::format("the furthest is {} ({}); along the reference's move it went {:.4g} times as far", worst.key,
                        against_bound(worst), worst.direct.fit())
          : fmt::format("an element of {} moved far further than any of the reference's", worst.key));
  if (const AxisNames axes = disagreeing_axes(worst.view, evidence.candidate(), worst.allowed); !axes.empty()) {
    finding.axis = axes[0];
    finding.notes.push_back(fmt::format("the replicas of {} have come apart", name_axes(axes)));
  }
  return finding;
}

}  // namespace gradparity::diagnose::rules
