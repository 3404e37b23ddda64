// Faults of pipeline parallelism.

#include "harness/faults/needs.h"

namespace gradparity::faults {
namespace {

using parallel::kPp;
using parallel::NormPlan;

constexpr const char* kExample = R"({
  "model": {"layers": 3, "tied": true}, "train": {"accumulation": 3},
  "layouts": ["pp=2", "pp=3", "pp=2,fsdp=2", "pp=2,tp=2,sp"]
})";

bool is_last_stage(const Scope& scope) { return scope.index(kPp[0]) + 1 == scope.facts().size(kPp); }

void first_gradients_reused(Seams& seams, const Scope& scope) {
  seams.stage_gradients +=
      [scope, first = std::make_shared<reference::Tensors>()](int index, reference::Tensors& seeds) {
        if (index == 0) *first = seeds;
        if (scope.now()) seeds = *first;
      };
}

}  // namespace

Faults pipeline_faults() {
  const Need stages = needs::several("pp > 1", kPp);
  const Need tie{"a trained weight that is tied across stages",
                 [](const Facts& facts) { return facts.any([](const Placement& p) { return p.stages.size() > 1; }); }};
  return {
      {"never_divided_by_tokens",
       Cause::wrong_scale,
       "The schedule differentiates the summed loss, and only the logged loss is divided by the tokens.",
       kStep,
       {stages, needs::no_scaler},
       on(&Seams::weighting, [](const Scope&, auto& weighting) { weighting.backward /= weighting.loss; }),
       kExample},
      {"last_stage_divided_again",
       Cause::wrong_scale,
       "The last stage divides its gradients by the number of microbatches, though the loss already was.",
       kStep,
       {stages, needs::microbatches},
       on_gradients([](const Scope& scope, const Shard& shard, Rank&) {
         if (is_last_stage(scope) && shard.placement.stages.size() == 1)
           shard.grad.div_(scope.job().scenario.train.accumulation);
       }),
       kExample},
      {"stage_clip_norm",
       Cause::wrong_clip_norm,
       "Each stage clips by the norm of its own gradients.",
       kStep,
       {stages},
       on(&Seams::norm,
          [](const Scope&, NormPlan& plan) {
            plan.axes = parallel::without(plan.axes, kPp);
            plan.count_tied_twice = true;
          }),
       kExample},
      {"tied_stages_not_summed",
       Cause::missing_sync,
       "The two stages that hold a tied weight never sum its gradient.",
       kStep,
       {tie},
       on(&Seams::route,
          [](const Scope&, const Shard&, parallel::Route& route) {
            if (route.over == parallel::Route::Over::stages) route.axes.clear();
          }),
       kExample},
      {"tied_weight_twice_in_norm",
       Cause::wrong_clip_norm,
       "The norm counts a tied weight on both of its stages.",
       kStep,
       {tie},
       on(&Seams::norm, [](const Scope&, NormPlan& plan) { plan.count_tied_twice = true; }),
       kExample},
      {"stage_gradients_reused",
       Cause::backward_divergence,
       "A stage reads every microbatch's output gradients from the first one's buffer.",
       kStep,
       {stages, needs::microbatches, needs::activations},
       first_gradients_reused,
       kExample},
      {"unreceived_send",
       Cause::collective_mismatch,
       "The last stage sends its loss to the first, which never receives it.",
       kStep,
       {stages},
       on(&Seams::after_backward,
          [](const Scope& scope, Rank& rank) {
            if (is_last_stage(scope))
              rank.collectives().transfer(at::zeros({1}, at::device(scope.job().device)), 0, {}, 0, kPp);
          }),
       kExample},
  };
}

}  // namespace gradparity::faults
