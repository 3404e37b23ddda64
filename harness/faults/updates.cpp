// Right gradients, and a clip, an optimizer or a loop that does the wrong thing with them.

#include "harness/faults/needs.h"
#include "reference/optimizer.h"

namespace gradparity::faults {
namespace {

using parallel::UpdatePlan;

auto change_update(void (*change)(const Scope&, const Shard&, UpdatePlan&)) {
  return on(&Seams::update, [change](const Scope& scope, const Shard& shard, UpdatePlan& plan) {
    if (scope.hits(shard.name())) change(scope, shard, plan);
  });
}

void never_zeroed(Seams& seams, const Scope& scope) {
  const auto left = std::make_shared<reference::NamedTensors>();
  seams.after_update += [left](Rank& rank) {
    for (const Shard& shard : rank.shards()) {
      if (shard.grad.defined()) (*left)[shard.name()] = shard.grad.clone();
    }
  };
  seams.after_backward += [left, scope](Rank& rank) {
    for (const Shard& shard : rank.shards()) {
      if (shard.grad.defined() && left->contains(shard.name()) && scope.hits(shard.name()))
        shard.grad.add_(left->at(shard.name()));
    }
  };
}

// Whether one of Adam-mini's blocks lies on more than one rank.
bool block_spans_ranks(const Facts& facts) {
  return facts.any([&](const Placement& placement) {
    const reference::Blocks blocks = reference::blocks_of(facts.job.scenario, *placement.parameter);
    const bool by_tp =
        placement.dim && facts.size(parallel::kTp) > 1 && (placement.dim != blocks.dim || blocks.count == 1);
    const bool flat = facts.job.scenario.sharding.fsdp == scenario::Sharding::Fsdp::flat;
    const Shape local = placement.local_shape(facts.size(parallel::kTp), 0);
    const Index rows = local.empty() ? 1 : chunk(local[0], facts.size(parallel::kFsdp), 0).size();
    const bool by_fsdp = placement.wrapper == parallel::Wrapper::fsdp && facts.size(parallel::kFsdp) > 1 &&
                         (flat || blocks.dim != 0 || rows % blocks.span != 0);
    return !blocks.per_element && (by_tp || by_fsdp);
  });
}

}  // namespace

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

Faults update_faults() {
  return {
      {"never_zeroed",
       Cause::stale_gradient,
       "Gradients carry over from the step before.",
       kParameters | kStep,
       {needs::trained, needs::second_step},
       never_zeroed,
       R"({"train": {"steps": 2, "max_norm": 1}})"},
      {"optimizer_before_sharding",
       Cause::not_updated,
       "The optimizer holds the tensors from before FSDP replaced them.",
       kParameters | kRanks | kStep,
       {needs::fsdp_shards},
       change_update([](const Scope&, const Shard& shard, UpdatePlan& plan) {
         plan.apply = shard.placement.wrapper != parallel::Wrapper::fsdp;
       })},
      {"local_block_mean",
       Cause::wrong_update,
       "Adam-mini takes a block's mean over the local shard.",
       kParameters | kRanks | kStep,
       {{"adam_mini, with a block that spans ranks", block_spans_ranks}},
       change_update([](const Scope&, const Shard&, UpdatePlan& plan) { plan.local_blocks = true; }),
       R"({"train": {"optimizer": "adam_mini"}})"},
      {"scaled_learning_rate",
       Cause::wrong_update,
       "The learning rate is multiplied by a factor, 2 by default.",
       kParameters | kRanks | kStep | kFactor,
       {needs::trained},
       change_update([](const Scope& scope, const Shard&, UpdatePlan& plan) { plan.settings.lr *= scope.factor(2); })},
      {"optimizer_state_lost",
       Cause::wrong_update,
       "The optimizer starts afresh in every step.",
       kParameters | kStep,
       {needs::trained, needs::second_step},
       change_update([](const Scope&, const Shard&, UpdatePlan& plan) { plan.keep_state = false; }),
       R"({"train": {"steps": 2, "max_norm": 1}})"},
  };
}

}  // namespace gradparity::faults
