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

void never_divided(Seams& seams, const Scope& scope) {
  seams.weighting +=
      [scope](parallel::Weighting& weighting) { weighting.backward /= scope.now() ? weighting.loss : 1; };
}

void last_stage_divided(Seams& seams, const Scope& scope) {
  seams.after_backward += [scope](Rank& rank) {
    for (const Shard& shard : rank.shards()) {
      if (shard.grad.defined() && is_last_stage(scope) && scope.now() && shard.placement.stages.size() == 1)
        shard.grad.div_(scope.job().scenario.train.accumulation);
    }
  };
}

void first_gradients_reused(Seams& seams, const Scope& scope) {
  seams.stage_gradients +=
      [scope, first = std::make_shared<reference::Tensors>()](int index, reference::Tensors& seeds) {
        if (index == 0) *first = seeds;
        if (scope.now()) seeds = *first;
      };
}

void unreceived_send(Seams& seams, const Scope& scope) {
  seams.after_backward += [scope](Rank& rank) {
    if (scope.now() && is_last_stage(scope))
      rank.collectives().transfer(at::zeros({1}, at::device(scope.job().device)), 0, {}, 0, kPp);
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
       {stages, needs::no_scaler()},
       never_divided,
       kExample},
      {"last_stage_divided_again",
       Cause::wrong_scale,
       "The last stage divides its gradients by the number of microbatches, though the loss already was.",
       kStep,
       {stages, needs::microbatches()},
       last_stage_divided,
       kExample},
      {"stage_clip_norm",
       Cause::wrong_clip_norm,
       "Each stage clips by the norm of its own gradients.",
       kStep,
       {stages},
       [](Seams& seams, const Scope& scope) {
         seams.norm += [scope](NormPlan& plan) {
           if (!scope.now()) return;
           plan.axes = parallel::without(plan.axes, kPp);
           plan.count_tied_twice = true;
         };
       },
       kExample},
      {"tied_stages_not_summed",
       Cause::missing_sync,
       "The two stages that hold a tied weight never sum its gradient.",
       kStep,
       {tie},
       [](Seams& seams, const Scope& scope) {
         seams.route += [scope](const Shard&, parallel::Route& route) {
           if (scope.now() && route.over == parallel::Route::Over::stages) route.axes.clear();
         };
       },
       kExample},
      {"tied_weight_twice_in_norm",
       Cause::wrong_clip_norm,
       "The norm counts a tied weight on both of its stages.",
       kStep,
       {tie},
       [](Seams& seams, const Scope& scope) {
         seams.norm += [scope](NormPlan& plan) { plan.count_tied_twice = plan.count_tied_twice || scope.now(); };
       },
       kExample},
      {"stage_gradients_reused",
       Cause::backward_divergence,
       "A stage reads every microbatch's output gradients from the first one's buffer.",
       kStep,
       {stages, needs::microbatches(), needs::activations()},
       first_gradients_reused,
       kExample},
      {"unreceived_send",
       Cause::collective_mismatch,
       "The last stage sends its loss to the first, which never receives it.",
       kStep,
       {stages},
       unreceived_send,
       kExample},
  };
}

}  // namespace gradparity::faults
