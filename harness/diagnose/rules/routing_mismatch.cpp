// The reference took over the candidate's choice of experts, and its own scores put that choice far from a tie.

#include "harness/diagnose/rules/rule.h"

namespace gradparity::diagnose::rules {

Answer routing_mismatch(const Question& asked) {
  const RoutingEvidence& routing = asked.evidence.routing;
  for (const capture::Flips& flips : routing.routers) {
    if (flips.gap <= routing.bound) continue;
    Finding finding{
        .cause = Cause::routing_mismatch,
        .module = flips.module,
        .message = fmt::format("{} sent a token to expert {}, where the reference's scores clearly choose expert {}",
                               flips.module.empty() ? "the model" : flips.module, flips.taken, flips.own),
        .notes = {fmt::format(
            "their scores are {} typical logits apart, and rounding explains {}; {} of its {} changed "
            "expert",
            scientific(flips.gap), scientific(routing.bound), flips.count, counted(flips.tokens, "token"))},
        .evidence = {{"gap", flips.gap}, {"bound", routing.bound}, {"flips", flips.count}},
        .experts = {flips.taken, flips.own}};
    if (asked.tensors.empty())
      finding.notes.emplace_back(
          "no module's output was compared, so an earlier fault of the forward pass would look the same");
    return finding;
  }
  return std::nullopt;
}

}  // namespace gradparity::diagnose::rules
