#include "harness/diagnose/rules.h"

#include "compat/convert.h"
#include "rules.inc"

namespace gradparity::diagnose::rules {
namespace {

using Released = diagnose::Evidence;
using compat::current;

Answer ask(Rule rule, const Released& from, Stage stage, const Suspects& suspects) {
  const compat::Current now(from);
  const Selection tensors = now.step.of(stage);
  // A rule finds a suspect's neighbours by its place in the stage.
  Selection chosen;
  evidence::Comparisons strangers;
  strangers.reserve(suspects.size());
  for (const diagnose::Comparison* suspect : suspects) {
    const auto known = std::ranges::find(tensors, suspect->key, &evidence::Comparison::key);
    chosen.push_back(known != tensors.end() ? *known : &strangers.emplace_back(current(*suspect)));
  }
  return rule({now.step, stage, tensors, chosen});
}

// The stage is that of the suspects, or else the rule's usual one.
template <Rule kRule, Stage kUsual>
Answer forward(const Released& from, const Suspects& suspects) {
  return ask(kRule, from, suspects.empty() ? kUsual : stage_of(capture::kind(suspects[0]->key)), suspects);
}

}  // namespace

Answer structure(const Released& evidence) { return forward<structure, Stage::structure>(evidence, {}); }

Answer data_mismatch(const Released& evidence) {
  return forward<data_mismatch, Stage::data>(evidence, diagnose::failing(evidence.fixed_inputs));
}

Answer initial_state(const Released& evidence, const Suspects& suspects) {
  return forward<initial_state, Stage::state>(evidence, suspects);
}

Answer forward_divergence(const Released& evidence, const Suspects& suspects) {
  return forward<forward_divergence, Stage::forward>(evidence, suspects);
}

Answer backward_divergence(const Released& evidence, const Suspects& suspects) {
  return forward<backward_divergence, Stage::backward>(evidence, suspects);
}

Answer loss_weighting(const Released& evidence, const Suspects& suspects) {
  return forward<loss_weighting, Stage::loss>(evidence, suspects);
}

Answer missing_gradient(const Released& evidence, const Suspects& suspects) {
  return forward<missing_gradient, Stage::gradients>(evidence, suspects);
}

Answer missing_sync(const Released& evidence, const Suspects& suspects) {
  return forward<missing_sync, Stage::gradients>(evidence, suspects);
}

Answer double_reduction(const Released& evidence, const Suspects& suspects) {
  return forward<double_reduction, Stage::gradients>(evidence, suspects);
}

Answer stale_gradient(const Released& evidence, const Suspects& suspects) {
  return forward<stale_gradient, Stage::gradients>(evidence, suspects);
}

Answer wrong_scale(const Released& evidence, const Suspects& suspects) {
  return forward<wrong_scale, Stage::gradients>(evidence, suspects);
}

Answer not_updated(const Released& evidence, const Suspects& suspects) {
  return forward<not_updated, Stage::update>(evidence, suspects);
}

Answer wrong_update(const Released& evidence, const Suspects& suspects) {
  return forward<wrong_update, Stage::update>(evidence, suspects);
}

Answer unexplained(const Released& evidence, const Suspects& suspects) {
  return forward<unexplained, Stage::gradients>(evidence, suspects);
}

Answer non_finite(const Released& evidence, const Suspects& suspects) {
  return forward<non_finite, Stage::gradients>(evidence, suspects);
}

Answer cast_mismatch(const Released& evidence, const diagnose::Comparisons& stage) {
  const compat::Current now(evidence);
  const evidence::Comparisons tensors = current(stage);
  const Stage of_keys = stage.empty() ? Stage::structure : stage_of(capture::kind(stage[0].key));
  return cast_mismatch({now.step, &stage == &evidence.gradients ? Stage::gradients : of_keys, all_of(tensors), {}});
}

Answer collective_mismatch(const Step& step) { return mismatch_in_ledger(step); }

Answer reduced_twice_in_ledger(const Step& step, bool gradients_differ) {
  return twice_in_ledger(step, gradients_differ);
}

Answer wrong_clip_norm(const Step& step, const diagnose::ClipAudit& audit) {
  const evidence::ClipAudit now = current(audit, step);
  return wrong_norm_or_coefficient(step, now.norms, evidence::failing(now.clipped));
}

Answer non_finite_in(const std::string& key, const TensorView& view, const Field* expected) {
  const Values masks = expected != nullptr ? compare::values_of(*expected) : Values{};
  return first_non_finite(key, *compare::stored_tensor(view), expected != nullptr ? &masks : nullptr);
}

}  // namespace gradparity::diagnose::rules
