// Weights or activations crossed the wire in less than anything is meant to compute in.

#include <algorithm>

#include "harness/diagnose/rules/cast/detectors.h"
#include "harness/diagnose/trace.h"

namespace gradparity::diagnose::rules::cast {

Answer in_transfer(const Question& asked) {
  const Evidence& evidence = asked.evidence;
  const Step& step = evidence.candidate();
  const bool forward = asked.stage == Stage::forward;
  const Selection suspects = failing(asked.tensors);
  if (!is_computed(asked.stage) || suspects.empty() || step.first().precision.float8) return std::nullopt;
  for (const capture::Record& record : step.records()) {
    if (!record.collectives) continue;
    for (const Collective& call : *record.collectives) {
      if (call.phase != "forward" && (forward || call.phase != "backward")) continue;
      const double roundoff = call.dtype && step.mesh().size(call.axes) > 1 ? unit_roundoff(*call.dtype) : 0;
      // A gradient may be meant to travel narrow, and a difference far beyond the type's rounding has another cause.
      const bool declared_narrow = reduces_gradients(call, step.mesh()) && roundoff <= evidence.noise.rounding().sum;
      if (roundoff <= evidence.noise.rounding().compute || declared_narrow) continue;
      if (!(suspects[0]->error() <= NoiseModel::assumed(roundoff, asked.tensors.size()).limit)) continue;
      Finding finding = finding_for(
          keys_of(suspects),
          fmt::format("values were sent in {} where {} is meant", name_of(*call.dtype), name_of(evidence.compute)),
          "the recorded collectives have " + describe(call));
      finding.axis = step.mesh().wide(call.axes)[0];
      finding.collectives = {{{record.rank}, call}};
      return finding;
    }
  }
  return std::nullopt;
}

}  // namespace gradparity::diagnose::rules::cast
