// No formula says what the clipped gradients should be, but they are a multiple of the reference's.

#include "harness/diagnose/rules/rule.h"

namespace gradparity::diagnose::rules {

Answer clipped_scale(const Question& asked) {
  const Scale& scale = asked.evidence.clipping.scale;
  if (scale.ok || asked.tensors.empty()) return std::nullopt;
  return Finding{.cause = Cause::wrong_clip_norm,
                 .tensors = keys_of(asked.tensors),
                 .factor = scale.factor,
                 .message = fmt::format("the clipped gradients are {:.4g} times the reference's", scale.factor),
                 .notes = {"the gradients match before the clip"},
                 .help = "give both runs the same threshold; if the clip is by a norm, see that it is over all shards",
                 .evidence = {{"fitted_factor", scale.factor}, {"bound", scale.bound}}};
}

}  // namespace gradparity::diagnose::rules
