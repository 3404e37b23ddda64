#include "harness/diagnose/decision/order.h"

#include "rules.inc"

namespace gradparity::diagnose::decision {

std::span<const Row> order_of_rules() {
  using enum Stage;
  using enum About;
  using enum Claim;
  using enum When;
  static const std::vector<Row> kOrder{
      {structure, rules::structure},

      {state, rules::no_master_weights},
      {state, rules::cast_mismatch},
      {state, rules::non_finite},
      {state, rules::initial_state},
      {state, rules::buffer_divergence},
      {state, rules::unexplained},

      {data, rules::data_mismatch},
      {backward, rules::collective_mismatch, differing, sole, cut_short},

      {forward, rules::cast_mismatch},
      {forward, rules::non_finite, first},
      {forward, rules::missing_sync, first},
      {forward, rules::forward_divergence, first},
      {forward, rules::routing_mismatch},

      // The loss, the backward pass and the gradients are read together, as one cause can show in all three.
      {loss, rules::loss_scale_mismatch},
      {loss, rules::non_finite},
      {backward, rules::cast_mismatch},
      {backward, rules::non_finite, first},
      {gradients, rules::cast_mismatch},
      {gradients, rules::non_finite},
      {gradients, rules::missing_gradient, unexplained, certain, incomplete},
      {gradients, rules::double_reduction, unexplained, certain, incomplete},
      {gradients, rules::unsummed_input, differing, sole, unnamed},
      {gradients, rules::missing_sync, unexplained, certain, incomplete, 2},
      {gradients, rules::stale_gradient, unexplained, tentative, incomplete},
      {gradients, rules::rank_scale, unexplained, tentative, unnamed},
      {gradients, rules::wrong_scale, unexplained, tentative, incomplete, 2},
      {loss, rules::loss_weighting, differing, sole, unsettled},
      {loss, rules::loss_computation, differing, sole, unsettled},
      {loss, rules::unexplained, unexplained, sole, incomplete},
      {backward, rules::missing_sync, first, sole, unsettled},
      {backward, rules::backward_divergence, first, sole, unsettled},
      {gradients, rules::unexplained, differing, sole, hopeless},
      {gradients, rules::unexplained, unexplained, tentative, unsettled},
      {loss, rules::unexplained, unexplained, tentative},

      // No widened bound may hide an explanation that fits.
      {gradients, rules::missing_gradient, doubtful, sole, unnamed},
      {gradients, rules::double_reduction, doubtful, sole, unnamed},
      {gradients, rules::missing_sync, doubtful, sole, unnamed},
      {gradients, rules::stale_gradient, doubtful, sole, unnamed},
      {gradients, rules::wrong_scale, doubtful, sole, unnamed},

      {clipping, rules::non_finite_norm},
      {clipping, rules::cast_mismatch},
      {clipping, rules::non_finite},
      {clipping, rules::wrong_clip_norm},
      {clipping, rules::clipped_scale},
      {clipping, rules::wrong_threshold},
      {clipping, rules::unexplained},

      {update, rules::no_master_weights},
      {update, rules::cast_mismatch},
      {update, rules::non_finite},
      {update, rules::not_updated, unexplained, certain},
      {update, rules::wrong_update, unexplained, certain},
      {update, rules::not_in_optimizer, differing, sole, unnamed},
      {update, rules::buffer_divergence, differing, sole, unnamed},
  };
  return kOrder;
}

}  // namespace gradparity::diagnose::decision
