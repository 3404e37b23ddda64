// Wrong norms, and wrong coefficients from right ones.

#include "harness/faults/needs.h"

namespace gradparity::faults {

Faults clipping_faults() {
  return {
      {"local_clip_norm",
       Cause::wrong_clip_norm,
       "Each rank clips by the norm of its own shards.",
       kRanks | kStep,
       {needs::shards},
       on(&Seams::norm, [](const Scope&, parallel::NormPlan& plan) { plan.keep_local = true; })},
      {"replicas_counted_in_norm",
       Cause::wrong_clip_norm,
       "The norm counts replicated weights once per tp rank.",
       kStep,
       {needs::tp,
        {"a trained weight that tp replicates",
         [](const Facts& facts) { return facts.any([](const Placement& p) { return !p.dim; }); }}},
       on(&Seams::norm, [](const Scope&, parallel::NormPlan& plan) { plan.count_replicas = true; })},
      {"never_clipped",
       Cause::wrong_clip_norm,
       "The norm is logged, but the gradients are left as they are.",
       kRanks | kStep,
       {needs::clipping},
       on(&Seams::clip_coefficient, [](const Scope&, double& factor) { factor = 1; })},
      {"clipped_before_unscaling",
       Cause::wrong_clip_norm,
       "The threshold is applied to gradients that still carry the loss scale.",
       kRanks | kStep,
       {needs::clipping, needs::scaler},
       on(&Seams::clip_coefficient,
          [](const Scope& scope, double& factor) { factor /= scope.job().precision.loss_scale; })},
  };
}

}  // namespace gradparity::faults
