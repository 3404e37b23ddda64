// Wrong norms, and wrong coefficients from right ones.

#include "harness/faults/needs.h"

namespace gradparity::faults {
namespace {

auto change_norm(bool parallel::NormPlan::* setting) {
  return [setting](Seams& seams, const Scope& scope) {
    seams.norm += [setting, scope](parallel::NormPlan& plan) { plan.*setting = plan.*setting || scope.now(); };
  };
}

}  // namespace

Faults clipping_faults() {
  return {
      {"local_clip_norm",
       Cause::wrong_clip_norm,
       "Each rank clips by the norm of its own shards.",
       kRanks | kStep,
       {needs::shards()},
       change_norm(&parallel::NormPlan::keep_local)},
      {"replicas_counted_in_norm",
       Cause::wrong_clip_norm,
       "The norm counts replicated weights once per tp rank.",
       kStep,
       {needs::tp(),
        {"a trained weight that tp replicates",
         [](const Facts& facts) { return facts.any([](const Placement& p) { return !p.dim; }); }}},
       change_norm(&parallel::NormPlan::count_replicas)},
      {"never_clipped",
       Cause::wrong_clip_norm,
       "The norm is logged, but the gradients are left as they are.",
       kRanks | kStep,
       {needs::clipping()},
       [](Seams& seams, const Scope& scope) {
         seams.clip_coefficient += [scope](double& coefficient) { coefficient = scope.now() ? 1 : coefficient; };
       }},
      {"clipped_before_unscaling",
       Cause::wrong_clip_norm,
       "The threshold is applied to gradients that still carry the loss scale.",
       kRanks | kStep,
       {needs::clipping(), needs::scaler()},
       [](Seams& seams, const Scope& scope) {
         seams.clip_coefficient +=
             [scope](double& coefficient) { coefficient /= scope.now() ? scope.job().precision.loss_scale : 1; };
       }},
  };
}

}  // namespace gradparity::faults
