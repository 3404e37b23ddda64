// Something is in a narrower type than intended. The whole stage is looked at, since a cast can hide within the bounds.

#include "harness/diagnose/rules/cast/detectors.h"
#include "harness/diagnose/rules/rule.h"

namespace gradparity::diagnose::rules {

Answer cast_mismatch(const Question& asked) {
  for (Rule* detector :
       {cast::in_storage, cast::in_inputs, cast::in_reduction, cast::in_transfer, cast::by_underflow, cast::by_bits}) {
    if (Answer finding = detector(asked)) return finding;
  }
  return std::nullopt;
}

// The optimizer updates 16-bit weights, where the reference keeps wider ones.
Answer no_master_weights(const Question& asked) {
  const Evidence& evidence = asked.evidence;
  const Step &reference = evidence.reference(), &candidate = evidence.candidate();
  // A reference that also computes in a wider type is meant to be finer, so then the updates must show the loss.
  if (asked.stage == Stage::state ? evidence.compute != evidence.reference_compute : asked.suspects.empty())
    return std::nullopt;
  Finding finding{.cause = Cause::cast_mismatch};
  for (const std::string& key : candidate.keys(Kind::param)) {
    if (!reference.has(key) || !candidate.has(sibling(Kind::grad, key)) || evidence.overrides.ignores(key)) continue;
    const DType own = candidate.dtype(key), theirs = reference.dtype(key);
    if (!is_float(own) || !narrower(own, DType::fp32) || narrower(theirs, DType::fp32)) continue;
    finding.tensors.push_back(key);
    finding.message =
        fmt::format("{} trained in {}, with no {} master copy as the reference has",
                    with_verb(finding.tensors.size(), "weight", "is", "are"), name_of(own), name_of(theirs));
    finding.notes = {
        fmt::format("an update below about {} of a weight is rounded away", scientific(unit_roundoff(own) / 2))};
  }
  finding.help = "load the model in fp32, and leave the cast to the mixed-precision policy or to autocast";
  return finding.tensors.empty() ? Answer() : finding;
}

}  // namespace gradparity::diagnose::rules
