#include "harness/diagnose/evidence/evidence.h"

#include <algorithm>

#include "harness/diagnose/evidence/parts.h"

namespace gradparity::diagnose::evidence {
namespace {

// Whether the truth shows what rounding costs this run. Any other would only move the baseline away.
bool is_finer(const Step& truth, const Step& reference, const Step& candidate) {
  const double expected = noise::rounding_of(reference).compute;
  const bool finer = narrower(noise::compute_dtype(reference), noise::compute_dtype(truth)) ||
                     noise::rounding_of(truth).compute < expected;
  return finer && noise::rounding_of(candidate).compute <= expected;
}

// A reference that was not made for this very run shows by its microbatches' losses whether it rounds as that does.
bool has_same_forward_passes(const Step& reference, const Step& candidate) {
  const auto losses_of = [](const Step& step) {
    std::multiset<double> losses;
    for (int rank = 0; rank < step.ranks(); ++rank) {
      for (double loss : step.values(key_of(Kind::microbatch_loss), rank)) losses.insert(std::isnan(loss) ? 0 : loss);
    }
    return losses;
  };
  const auto own = losses_of(candidate);
  return std::ranges::all_of(candidate.mesh().axes, [](const Axis& axis) { return axis.role == Role::data; }) &&
         !own.empty() && own == losses_of(reference);
}

}  // namespace

bool Evidence::skipped() const {
  const std::size_t ranks = candidate().skipped().size();
  return ranks == candidate().ranks() || (ranks == 0 && runs.reference && !reference().skipped().empty());
}

bool Evidence::overflowed() const {
  const auto infinite = [](const Comparison& tensor) { return !std::isfinite(tensor.distance + tensor.direct.dd); };
  return skipped() && std::ranges::any_of(gradients, infinite);
}

bool Evidence::computes_alike() const {
  return compute == reference_compute && candidate().first().weights_in_use == reference().first().weights_in_use;
}

bool Evidence::is_made_for_candidate() const {
  return reference().first().made_for && reference().first().made_for == candidate().first().run;
}

bool Evidence::has_stated_noise() const {
  return !reference().first().noise.empty() && !measured() && computes_alike() && !noise.rounding().same_bits;
}

bool Evidence::is_joined_besides() const {
  return history.took_microbatches && reference().first().microbatches.empty();
}

bool Evidence::has_same_loss_inputs() const {
  const auto is_output = [](const Comparison& tensor) { return capture::name_in(tensor.key) == capture::kWholeModel; };
  const auto is_same = [](const Comparison& tensor) { return tensor.error() <= margin::kResolution; };
  return is_made_for_candidate() && reference().first().wide_loss && std::ranges::any_of(forward.tensors, is_output) &&
         std::ranges::all_of(forward.tensors, is_same);
}

bool Evidence::has_same_update_inputs() const {
  return is_made_for_candidate() && std::ranges::count(reference().first().pins, "gradients") > 0;
}

Selection Evidence::of(Stage stage) const {
  switch (stage) {
    case Stage::state: return all_of(state);
    case Stage::data: return all_of(fixed_inputs);
    case Stage::forward: return all_of(forward.tensors);
    case Stage::loss: return loss.loss ? Selection{&*loss.loss} : Selection{};
    case Stage::backward: return all_of(backward.tensors);
    case Stage::gradients: return all_of(gradients);
    case Stage::clipping: return all_of(clipping.audit.clipped);
    case Stage::update: return all_of(updates);
    default: return {};
  }
}

namespace {

// A loss that is multiplied by other than a power of two rounds its whole backward pass otherwise.
bool runs_at_another_scale(const Evidence& found) {
  const auto first = std::ranges::find_if_not(found.backward.tensors, &Comparison::negligible);
  const double factor = first == found.backward.tensors.end() ? found.scale.common.factor : first->direct.fit();
  const double exponent = std::log2(std::abs(factor));
  return std::abs(exponent - std::round(exponent)) > margin::kAnotherScale;
}

enum class SameBits : std::uint8_t { no, if_claimed, yes };

// Each part reads only what was gathered before it.
Evidence gather_with(SameBits same_bits, RunSteps runs, const RunSteps& next, const History& history,
                     const Overrides& overrides) {
  Evidence found{std::move(runs), history, overrides};
  const Step &reference = found.reference(), &candidate = found.candidate();
  found.compute = noise::compute_dtype(candidate);
  found.reference_compute = noise::compute_dtype(reference);
  noise::Rounding rounding = coarser(noise::rounding_of(reference), noise::rounding_of(candidate));
  rounding.same_bits = same_bits == SameBits::yes ||
                       (same_bits == SameBits::if_claimed && reference.first().same_bits && found.computes_alike() &&
                        (found.is_made_for_candidate() || has_same_forward_passes(reference, candidate)));
  if (const Step* truth = rounding.same_bits ? nullptr : found.runs.truth.get()) {
    found.truth = is_finer(*truth, reference, candidate) ? Truth::measures : Truth::no_finer;
  }

  found.gradients = measure_kind(Kind::grad, found);
  if (found.measured() && truth_is_far(found.gradients, rounding, found.step())) {
    found.truth = Truth::far;
    for (const Comparison& tensor : found.gradients) found.far_by[tensor.key] = tensor.to_truth.distance();
    found.gradients = measure_kind(Kind::grad, found);
  }
  found.noise = NoiseModel(rounding);
  found.balances = balances_of(reference, candidate, overrides);
  take_stated_noise(found.gradients, found);
  allow_for_cancelling(found.gradients, found.noise);
  found.state = compare_state(found);
  found.counters = sum_counters(found.state, found);
  const NoiseModel drifted(rounding, drift_of(found));
  bound_statistics(found.state, found, drifted);
  found.noise = drifted.with(typical_of(found.gradients));
  bound_by_noise(found.gradients, found.noise, overrides);

  found.rows = match_all_rows(found);
  found.fixed_inputs = compare_fixed_inputs(found);
  found.forward = compare_activations(Stage::forward, found, false);
  found.routing = audit_routing(reference, found.noise);
  found.backward = compare_activations(Stage::backward, found, found.forward.in_order);
  rounding.same_bits = true;
  found.loss = compare_losses({reference, candidate, found.baseline_truth(), found.runs.repeat.get()},
                              found.has_same_loss_inputs() ? NoiseModel(rounding) : found.noise, overrides);
  found.doubtful = doubtful_among(found.gradients, found.noise, found.loss.expected_tokens);
  found.scale = fit_scales(found.gradients, found.noise, found.loss.expected_tokens);
  allow_for_late_scaling(found.backward, found);
  if (failing(found.gradients).empty()) found.loss.allow_for(found.backward.factor);
  leave_out_overwritten_output(found.forward, found);
  found.balance = balance_beside_reference(found);
  found.clipping = compare_clipping(found);
  found.updates = compare_updates(found, next);
  found.buffers = compare_updated_buffers(found);
  std::ranges::move(sum_counters(found.buffers, found), std::back_inserter(found.counters));
  return found;
}

}  // namespace

// A reference that `check` made has run at the candidate's own scale.
Evidence gather(const RunSteps& runs, const RunSteps& next, const History& history, const Overrides& overrides) {
  Evidence found = gather_with(SameBits::if_claimed, runs, next, history, overrides);
  if (may_round_alike(found)) {
    Evidence sharp = gather_with(SameBits::yes, runs, next, history, overrides);
    if (do_round_alike(found, sharp)) return sharp;
  }
  if (!found.noise.rounding().same_bits || found.is_made_for_candidate() || !runs_at_another_scale(found)) return found;
  return gather_with(SameBits::no, runs, next, history, overrides);
}

Evidence gather_alone(std::shared_ptr<const Step> step, std::shared_ptr<const Step> next, const History& history,
                      const Overrides& overrides) {
  Evidence found{
      .runs = {.candidate = std::move(step)}, .history = history, .overrides = overrides, .next = std::move(next)};
  const Step& own = found.candidate();
  found.replicas = check_all_replicas(own, overrides);
  found.balance = balance_alone(own, history.previous.get(), overrides);
  KnownGradients gradients;
  for (const auto& [key, tensor, norm] : found.replicas.gradients) gradients[key] = {tensor, norm};
  if (own.has_stepped() && !gradients.empty())
    found.clipping.audit = audit_clipping(own, clips_or_none(own), gradients, overrides);
  return found;
}

Evidence gather_unpaired(std::shared_ptr<const Step> step, const History& history, const Overrides& overrides) {
  Evidence found{{.candidate = std::move(step)}, history, overrides};
  const Step& own = found.candidate();
  found.replicas = check_open_replicas(own, {}, overrides);
  if (own.skipped().empty()) found.clipping.audit = audit_clipping(own, clips_or_none(own), {}, overrides);
  return found;
}

}  // namespace gradparity::diagnose::evidence
