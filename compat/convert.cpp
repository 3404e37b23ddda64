#include "compat/convert.h"

namespace gradparity::diagnose::compat {
namespace {

// The fields that both generations of a type have, as they are.

template <class From, class To>
void copy_numbers(const From& from, To& to) {
  to.key = from.key;
  to.direct = from.direct;
  to.observed = {from.observed.elements, from.observed.size, from.observed.noise, from.observed.repeat};
  std::tie(to.distance, to.peak, to.spread, to.worst, to.allowed, to.allowed_spread, to.overridden, to.ok) = std::tie(
      from.distance, from.peak, from.spread, from.worst, from.allowed, from.allowed_spread, from.overridden, from.ok);
}

template <class To, class From>
To norm_as(const From& from) {
  To to;
  std::tie(to.clip, to.keys, to.own, to.logged, to.error, to.bound, to.ranks_agree, to.coefficient) =
      std::tie(from.clip, from.keys, from.own, from.logged, from.error, from.bound, from.ranks_agree, from.coefficient);
  return to;
}

template <class To, class From>
To rows_as(const From& from) {
  return {static_cast<typename To::State>(from.state),
          from.reason,
          from.order,
          from.counts,
          from.keys,
          from.expected,
          from.seen,
          from.missing,
          from.repeated,
          from.foreign,
          from.axis,
          from.replicas_differ};
}

template <class To, class From>
To history_as(const From& from) {
  To to{from.steps,           from.failed, from.previous,    {},
        from.weight_distance, from.idle,   from.truth_ahead, from.updates_unknown};
  for (const auto& [name, errors] : from.gradient_noise) to.gradient_noise[name] = {errors.candidate, errors.reference};
  return to;
}

template <class To, class From>
To loss_as(const From& from) {
  To to{std::nullopt, from.combined, from.expected, from.tokens, from.expected_tokens};
  if (const auto& by = from.reweighted) to.reweighted = {by->loss, by->skew, by->microbatches, by->plain};
  return to;
}

}  // namespace

evidence::Comparison current(const Comparison& tensor) {
  evidence::Comparison to;
  if (tensor.measured) to = *std::static_pointer_cast<const evidence::Comparison>(tensor.measured);
  copy_numbers(tensor, to);
  to.tensor = compare::stored_tensor(tensor.view);
  to.reference = compare::values_of(tensor.reference);
  to.truth = tensor.truth ? std::optional(compare::values_of(*tensor.truth)) : std::nullopt;
  to.repeat = tensor.repeat ? std::optional(compare::values_of(*tensor.repeat)) : std::nullopt;
  return to;
}

Comparison released(const evidence::Comparison& tensor) {
  const Shape& shape = tensor.tensor->shape();
  Comparison to{.view = compare::view_of(*tensor.tensor),
                .reference = compare::field_of(tensor.reference, shape),
                .measured = std::make_shared<const evidence::Comparison>(tensor)};
  copy_numbers(tensor, to);
  if (tensor.truth) to.truth = compare::field_of(*tensor.truth, shape);
  if (tensor.repeat) to.repeat = compare::field_of(*tensor.repeat, shape);
  return to;
}

evidence::Comparisons current(const Comparisons& stage) {
  evidence::Comparisons to;
  for (const Comparison& tensor : stage) to.push_back(current(tensor));
  return to;
}

Comparisons released(const evidence::Selection& stage) {
  Comparisons to;
  for (const evidence::Comparison* tensor : stage) to.push_back(released(*tensor));
  return to;
}

evidence::ClipAudit current(const ClipAudit& audit, const Step& step) {
  evidence::ClipAudit to{.clipped = current(audit.clipped)};
  for (const NormAudit& from : audit.norms) {
    evidence::NormAudit& norm = to.norms.emplace_back(norm_as<evidence::NormAudit>(from));
    norm.limits = {norm.bound, norm.bound};
    for (const std::string& key : norm.keys) norm.gradients.push_back(compare::stored_tensor(step, key));
    if (step.has(norm.clip.norm_key)) norm.tensor = compare::stored_tensor(step, norm.clip.norm_key);
  }
  return to;
}

ClipAudit released(const evidence::ClipAudit& audit) {
  ClipAudit to{.clipped = released(all_of(audit.clipped))};
  for (const evidence::NormAudit& norm : audit.norms) to.norms.push_back(norm_as<NormAudit>(norm));
  return to;
}

LossEvidence released(const evidence::LossEvidence& loss) {
  auto to = loss_as<LossEvidence>(loss);
  if (loss.loss) to.loss = released(*loss.loss);
  return to;
}

evidence::RowMatch current(const RowMatch& rows) { return rows_as<evidence::RowMatch>(rows); }
RowMatch released(const evidence::RowMatch& rows) { return rows_as<RowMatch>(rows); }
evidence::History current(const History& history) { return history_as<evidence::History>(history); }
History released(const evidence::History& history) { return history_as<History>(history); }
evidence::Sides current(const Sides& sides) { return {sides.reference, sides.candidate, sides.truth, sides.repeat}; }
noise::Rounding current(const compare::Rounding& rounding) { return {rounding.compute, rounding.sum, rounding.flips}; }

Current::Current(const Evidence& from)
    : history(current(from.history)),
      step{.sides = current(from.sides),
           .history = history,
           .overrides = from.overrides,
           .compute = from.compute,
           .reference_compute = from.reference_compute,
           .truth = from.measured ? evidence::Truth::measures : evidence::Truth::none,
           .state = current(from.state),
           .rows = {current(from.rows)},
           .fixed_inputs = current(from.fixed_inputs),
           .forward = {current(from.forward), 0, true},
           .backward = {current(from.backward), 0, true},
           .loss = loss_as<evidence::LossEvidence>(from.loss),
           .gradients = current(from.gradients),
           .scale = {{from.scale.factor, from.scale.bound, from.scale.ok}},
           .balances = evidence::balances_of(from.reference(), from.candidate(), from.overrides),
           .clipping = {current(from.clipping, from.candidate())},
           .updates = current(from.updates)},
      coverage{.notes = from.notes} {
  step.noise = noise::NoiseModel(current(from.rounding), from.drift, typical_of(step.gradients));
  if (from.loss.loss) step.loss.loss = current(*from.loss.loss);
  for (Stage stage : kAllStages) {
    const auto why = from.unchecked.find(stage_name(stage));
    if (why != from.unchecked.end()) coverage.unchecked[stage] = why->second;
  }
  if (decision::coverage_of(step).set_aside.contains(Stage::update) && coverage.unchecked.contains(Stage::update)) {
    coverage.set_aside.insert(Stage::update);
  }
}

}  // namespace gradparity::diagnose::compat
