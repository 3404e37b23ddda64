// One rule per cause. A rule reads the evidence and either names its cause or stays silent. `suspects` are the tensors
// that are still unexplained.
#pragma once

#include <optional>

#include "harness/diagnose/evidence.h"
#include "harness/diagnose/judgement.h"

namespace gradparity::diagnose::rules {

using Answer = std::optional<Finding>;

Answer structure(const diagnose::Evidence& evidence);
Answer initial_state(const diagnose::Evidence& evidence, const Suspects& suspects);
Answer data_mismatch(const diagnose::Evidence& evidence);
Answer collective_mismatch(const Step& step);
Answer forward_divergence(const diagnose::Evidence& evidence, const Suspects& suspects);
Answer backward_divergence(const diagnose::Evidence& evidence, const Suspects& suspects);
Answer loss_weighting(const diagnose::Evidence& evidence, const Suspects& suspects);
Answer missing_gradient(const diagnose::Evidence& evidence, const Suspects& suspects);
Answer missing_sync(const diagnose::Evidence& evidence, const Suspects& suspects);
Answer double_reduction(const diagnose::Evidence& evidence, const Suspects& suspects);
Answer reduced_twice_in_ledger(const Step& step, bool gradients_differ);
Answer stale_gradient(const diagnose::Evidence& evidence, const Suspects& suspects);
Answer wrong_scale(const diagnose::Evidence& evidence, const Suspects& suspects);
Answer wrong_clip_norm(const Step& step, const diagnose::ClipAudit& audit);
Answer not_updated(const diagnose::Evidence& evidence, const Suspects& suspects);
Answer wrong_update(const diagnose::Evidence& evidence, const Suspects& suspects);
Answer unexplained(const diagnose::Evidence& evidence, const Suspects& suspects);

// Looks at a whole stage, since a cast can hide within the bounds.
Answer cast_mismatch(const diagnose::Evidence& evidence, const diagnose::Comparisons& stage);

// The first of the suspects that holds a NaN or an infinity that the reference lacks.
Answer non_finite(const diagnose::Evidence& evidence, const Suspects& suspects);
Answer non_finite_in(const std::string& key, const TensorView& view, const Field* expected);

}  // namespace gradparity::diagnose::rules
