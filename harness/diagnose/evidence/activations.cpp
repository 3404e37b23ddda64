#include "harness/diagnose/evidence/activations.h"

#include <algorithm>

#include "harness/compare/viewed_tensor.h"
#include "harness/diagnose/evidence/parts.h"

namespace gradparity::diagnose::evidence {
namespace {

TensorPtr joined(const Step* step, const std::string& key, const RowMatch& rows) {
  auto view = step != nullptr && step->has(key) ? view_rows(*step, key, rows) : std::nullopt;
  return view && view->complete() ? compare::tensor_of(std::move(*view)) : nullptr;
}

}  // namespace

Activations compare_activations(Stage stage, const Evidence& so_far, bool in_order) {
  const Step &reference = so_far.reference(), &candidate = so_far.candidate();
  const RowMatches& rows = so_far.rows;
  Activations found;
  // A pipeline's ranks each know the order of their own modules alone.
  const bool is_staged = candidate.mesh().size(&Axis::splits_layers) > 1;
  for (const std::string& key : (is_staged ? reference : candidate).keys()) {
    if (stage_of(capture::kind(key)) != stage || so_far.overrides.ignores(key)) continue;
    if (!reference.has(key) || !candidate.has(key)) continue;
    const TensorPtr own = joined(&candidate, key, rows.candidate);
    const auto beside = [&](const Step* step, const RowMatch& order) {
      const TensorPtr other = own ? joined(step, key, order) : nullptr;
      return other && comparable(*other, *own) ? std::optional(other->copy()) : std::nullopt;
    };
    const auto expected = beside(&reference, {.state = rows.candidate.state});
    if (!expected) {
      ++found.unfit;
      continue;
    }
    found.tensors.push_back({.key = key,
                             .tensor = own,
                             .reference = *expected,
                             .truth = beside(so_far.baseline_truth(), rows.truth),
                             .repeat = beside(so_far.runs.repeat.get(), rows.repeat)});
  }
  measure_all(found.tensors);
  take_stated_noise(found.tensors, so_far);
  bound_by_noise(found.tensors, so_far.noise.with(typical_of(found.tensors)), so_far.overrides);

  // Without inputs the order of the rows is a guess, which one tensor that matches bears out.
  const bool one_share = candidate.mesh().size(Role::data) * reference.mesh().size(Role::data) == 1;
  const auto bears_out = [&](const Comparison& tensor) {
    return tensor.ok && !tensor.negligible() && candidate.pieces(tensor.key).front().entry->row_dim;
  };
  found.in_order = in_order || one_share || rows.candidate.state == RowMatch::State::matched ||
                   std::ranges::any_of(found.tensors, bears_out);
  return found;
}

void allow_for_late_scaling(Activations& backward, const Evidence& so_far) {
  const auto first = std::ranges::find_if_not(backward.tensors, &Comparison::negligible);
  if (first == backward.tensors.end() || first->ok || first->overridden) return;
  const double factor = first->direct.fit(), doubt = first->bound();
  const bool in_gradients_too = std::abs(so_far.scale.common.factor / factor - 1) <= doubt;
  if (!(factor > 0) || in_gradients_too || !first->explained_by(first->baseline() * factor, factor)) return;
  backward.factor = factor;
  for (Comparison& tensor : backward.tensors) {
    Comparison scaled{.key = tensor.key, .tensor = tensor.tensor, .reference = tensor.reference * factor};
    if (tensor.truth) scaled.truth = *tensor.truth * factor;
    if (tensor.repeat) scaled.repeat = *tensor.repeat * factor;
    tensor = std::move(scaled);
  }
  measure_all(backward.tensors);
  take_stated_noise(backward.tensors, so_far);
  bound_by_noise(backward.tensors, so_far.noise.with(typical_of(backward.tensors)), so_far.overrides);
}

void leave_out_overwritten_output(Activations& forward, const Evidence& so_far) {
  const bool rest_agrees = so_far.loss.loss && so_far.loss.loss->ok && !so_far.gradients.empty() &&
                           failing(so_far.gradients).empty() && failing(forward.tensors).size() == 1;
  const auto is_overwritten = [](const Comparison& tensor) {
    return capture::name_in(tensor.key) == capture::kWholeModel && !tensor.ok && !tensor.overridden &&
           tensor.error() > margin::kOverwritten;
  };
  forward.overwritten = rest_agrees && std::erase_if(forward.tensors, is_overwritten) > 0;
}

RoutingEvidence audit_routing(const Step& reference, const NoiseModel& model) {
  RoutingEvidence found{.bound = model.tie()};
  for (const capture::Record& record : reference.records()) {
    if (reference.leader(record.rank, reference.axes(Role::tensor)) != record.rank) continue;
    for (const capture::Flips& flips : record.routing) {
      const auto known = std::ranges::find(found.routers, flips.module, &capture::Flips::module);
      if (known == found.routers.end()) {
        found.routers.push_back(flips);
        continue;
      }
      const Index tokens = known->tokens + flips.tokens, count = known->count + flips.count;
      if (flips.gap > known->gap) *known = flips;
      std::tie(known->tokens, known->count) = std::pair(tokens, count);
    }
  }
  return found;
}

}  // namespace gradparity::diagnose::evidence
