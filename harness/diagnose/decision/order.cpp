#include "harness/diagnose/decision/order.h"

#include "harness/diagnose/rules/balance/rules.h"
#include "harness/diagnose/rules/cast/detectors.h"

namespace gradparity::diagnose::decision {

std::span<const RuleGroup> rule_groups() {
  using enum Stage;
  using enum Strength;
  using enum About;
  using enum Claim;
  using enum When;
  using enum After;
  using enum evidence::Pairing;
  namespace own = rules::own;
  namespace sum = rules::balance;

  static const std::vector<Row> kComparison{
      {structure, rules::structure},

      {state, rules::no_master_weights},
      {state, rules::cast_mismatch},
      {state, rules::non_finite},
      {state, rules::initial_state},
      {state, rules::buffer_divergence},
      {state, rules::unexplained, place},

      {data, rules::data_mismatch},
      {backward, rules::collective_mismatch, cause, differing, sole, even_if_aborted},

      {forward, rules::cast_mismatch},
      {forward, rules::non_finite, cause, first},
      {forward, rules::missing_sync, cause, first},
      {forward, rules::forward_divergence, cause, first},
      {forward, rules::routing_mismatch},

      // The loss, the backward pass and the gradients are read together, as one cause can show in all three.
      {loss, rules::loss_scale_mismatch},
      {loss, rules::non_finite},
      {loss, rules::unequal_shares},
      {backward, rules::cast_mismatch},
      {backward, rules::non_finite, cause, first},
      {gradients, rules::cast_mismatch},
      {gradients, rules::non_finite},
      {gradients, rules::missing_gradient, cause, unexplained, certain, incomplete},
      {gradients, rules::double_reduction, cause, unexplained, certain, incomplete},
      {gradients, rules::unsummed_input, cause, differing, sole, unnamed},
      {gradients, rules::missing_sync, cause, unexplained, certain, incomplete, 2},
      {gradients, rules::stale_gradient, cause, unexplained, tentative, incomplete},
      {gradients, rules::rank_scale, cause, unexplained, tentative, unnamed},
      {gradients, rules::wrong_scale, cause, unexplained, tentative, incomplete, 2},
      {loss, rules::loss_weighting, cause, differing, sole, unsettled},
      {loss, rules::loss_computation, cause, differing, sole, unsettled},
      {loss, rules::unexplained, place, unexplained, sole, incomplete},
      {backward, rules::missing_sync, cause, first, sole, unsettled},
      {backward, rules::backward_divergence, cause, first, sole, unsettled},
      {gradients, rules::unexplained, place, differing, sole, mostly_unexplained},
      {gradients, rules::unexplained, place, unexplained, tentative, unsettled},
      {loss, rules::unexplained, place, unexplained, tentative},

      // No widened bound may hide an explanation that fits.
      {gradients, rules::missing_gradient, cause, doubtful, sole, unnamed},
      {gradients, rules::double_reduction, cause, doubtful, sole, unnamed},
      {gradients, rules::missing_sync, cause, doubtful, sole, unnamed},
      {gradients, rules::stale_gradient, cause, doubtful, sole, unnamed},
      {gradients, rules::wrong_scale, cause, doubtful, sole, unnamed},

      {clipping, rules::non_finite_norm},
      {clipping, rules::cast_mismatch},
      {clipping, rules::non_finite},
      {clipping, rules::wrong_threshold},
      {clipping, rules::wrong_clip_norm},
      {clipping, rules::clipped_scale},
      {clipping, rules::unexplained, place},

      {update, rules::no_master_weights},
      {update, rules::cast_mismatch},
      {update, rules::non_finite},
      {update, rules::not_updated, cause, unexplained, certain},
      {update, rules::wrong_update, cause, unexplained, certain},
      {update, rules::not_in_optimizer, cause, differing, sole, unnamed},
      {update, rules::buffer_divergence, cause, differing, sole, unnamed},
  };

  // The balance, with the simplest explanations first. Each is asked about what the earlier ones leave.
  static const std::vector<Row> kBalance{
      {balance, sum::absent, cause_in_sum, unexplained, by_size},
      {balance, sum::copied_shards, cause_in_sum, unexplained, by_size},
      {balance, sum::unsynced, cause_in_sum, unexplained, by_size},
      {balance, sum::stale, cause_in_sum, unexplained, by_size},
      {balance, sum::scaled, cause_in_sum, unexplained, by_size},
      {balance, sum::by_microbatch, decisive, unexplained, by_size},
      {balance, sum::by_rank, cause_in_sum, unexplained, by_size},
      {balance, sum::zero_shards, cause_in_sum, unexplained, by_size},
      {balance, sum::by_rank_and_microbatch, decisive, unexplained, by_size},
      {balance, sum::narrow, cause_in_sum, unexplained, by_size},
      {balance, sum::unexplained, place_in_sum, unexplained, by_size, mostly_unexplained},
  };

  static const std::vector<RuleGroup> kGroups{
      {{compared}, anything, kComparison},

      {{alone}, anything, {{loss, rules::loss_scale_mismatch, decisive}}, true},
      {{alone, unpaired}, anything, {{state, own::non_finite, decisive}}},
      {{alone}, anything, {{data, own::same_batches}}},
      {{alone, unpaired}, anything, {{backward, rules::collective_mismatch}}},
      {{unpaired}, anything, {{gradients, own::reduced_twice}}},
      // What the trace of collectives shows is certain, so it stands for the balance.
      {{alone},
       no_decisive_finding,
       {{gradients, rules::cast::in_reduction, decisive, differing, certain},
        {gradients, sum::summed_again, decisive, differing, certain}}},
      {{compared, alone}, no_decisive_finding, kBalance},
      {{alone}, no_decisive_finding, {{balance, sum::still_scaled, cause_in_sum}}},
      {{alone},
       nothing,
       {{clipping, own::wrong_clip}, {update, own::unmoved_weights}, {update, own::diverging_update}}},
      {{alone, unpaired}, anything, {{state, own::disagreeing_replicas, replicas}}},

      // What a comparison that found nothing has left open.
      {{matched},
       anything,
       {{state, own::non_finite, decisive},
        {update, own::diverging_update},
        {state, own::disagreeing_replicas, replicas}}},
  };
  return kGroups;
}

std::pair<Stage, Strength> precedence_of(const Finding& finding, Strength strength) {
  // A module's gradient that merely differs may follow from how the parameters' gradients were accumulated.
  const bool of_gradients = finding.stage == Stage::balance || finding.cause == Cause::backward_divergence;
  return {of_gradients ? Stage::gradients : finding.stage.known().value(), strength};
}

bool leads_over_comparison(const Judgement& alone, const Judgement& compared) {
  if (alone.findings.empty() || compared.verdict == Verdict::pass) return false;
  return compared.findings.empty() ||
         (compared.findings[0].cause == Cause::unexplained && alone.findings[0].cause != Cause::unexplained);
}

}  // namespace gradparity::diagnose::decision
