// The runs declare different thresholds, and the lower one clips.

#include "harness/diagnose/rules/rule.h"

namespace gradparity::diagnose::rules {

Answer wrong_threshold(const Question& asked) {
  const Evidence& evidence = asked.evidence;
  const auto &own = evidence.candidate().first().clips, &expected = evidence.reference().first().clips;
  if (evidence.skipped() || own.size() != expected.size()) return std::nullopt;
  for (std::size_t i = 0; i < own.size(); ++i) {
    const NormAudit& norm = evidence.clipping.audit.norms[i];
    const double applied = clip_coefficient(own[i].max_norm, norm.own);
    const double wanted = clip_coefficient(expected[i].max_norm, norm.own);
    const bool comparable = own[i].norm_key == expected[i].norm_key && own[i].norm_type == expected[i].norm_type;
    if (!comparable || evidence.overrides.ignores(own[i].norm_key) ||
        !(std::abs(applied - wanted) > margin::kSameNumber * wanted)) {
      continue;
    }
    return Finding{.cause = Cause::wrong_clip_norm,
                   .tensors = {own[i].norm_key},
                   .message = fmt::format("the threshold is {:g}, and the reference's is {:g}", own[i].max_norm,
                                          expected[i].max_norm),
                   .notes = {fmt::format("the gradients' norm is {:.7g}", norm.own)},
                   .help = "give both runs the same max_norm",
                   .evidence = {{"applied", applied}, {"coefficient", wanted}}};
  }
  return std::nullopt;
}

}  // namespace gradparity::diagnose::rules
