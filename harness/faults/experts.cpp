// Faults of expert parallelism, and of a mixture's auxiliary loss.

#include "harness/faults/needs.h"

namespace gradparity::faults {
namespace {

using parallel::kEp;

constexpr const char* kExample = R"({
  "model": {"experts": 4, "ffn": 24, "aux_loss": 4},
  "layouts": ["ddp=2,ep=2", "fsdp=2,ep=2", "fsdp=4,ep=2", "ddp=2,tp=2,sp,ep=2"]
})";

// Which of these experts the rank holds.
Tensor is_local(const Tensor& experts, const Scope& scope) {
  const int index = scope.index(kEp[0]) * scope.facts().size({kEp[1]}) + scope.index(kEp[1]);
  return experts.div(scope.facts().blueprint().experts / scope.facts().size(kEp), "floor") == index;
}

void divided_by_wrong_group(Seams& seams, const Scope& scope) {
  seams.after_backward += [scope](Rank& rank) {
    for (const Shard& shard : rank.shards()) {
      if (shard.grad.defined() && shard.placement.owner && scope.hits(shard.name()))
        shard.grad.mul_(scope.facts().size(kEp));
    }
  };
}

void local_router_gradient(Seams& seams, const Scope& scope) {
  seams.gates += [scope](Tensor& gates, const Tensor& chosen) {
    if (scope.now()) gates = at::where(is_local(chosen, scope), gates, gates.detach());
  };
}

void local_routing(Seams& seams, const Scope& scope) {
  seams.router_logits += [scope](Tensor& logits) {
    const Tensor experts = at::arange(logits.size(-1), logits.options().dtype(at::kLong));
    if (scope.now()) logits = logits.masked_fill(~is_local(experts, scope), -HUGE_VAL);
  };
}

// A family of the user's may tell it through its options alone.
Index top_k_of(const Facts& facts) { return facts.blueprint().options.value("top_k", facts.blueprint().top_k); }

void detached_tally(Seams& seams, const Scope& scope) {
  seams.module_output += [scope](const std::string& module, reference::Tensors& outputs) {
    const bool mixture = outputs.size() > 1 && std::ranges::count(scope.facts().blueprint().blocks, module) == 0;
    if (mixture && scope.hits(module)) outputs[1] = outputs[1].detach();
  };
}

}  // namespace

Faults expert_faults() {
  const Need dealt = needs::several("ep > 1", kEp);
  const Need trained{"a trained expert under ep > 1", [](const Facts& facts) {
                       return facts.any([](const Placement& p) { return p.owner.has_value(); });
                     }};
  const Need several{"model.top_k > 1", [](const Facts& facts) { return top_k_of(facts) > 1; }};
  const Need balanced{"model.aux_loss > 0", [](const Facts& facts) {
                        return facts.blueprint().options.value("aux_loss", facts.blueprint().aux_loss) > 0;
                      }};
  const Need choice{"more experts than model.top_k",
                    [](const Facts& facts) { return facts.blueprint().experts > top_k_of(facts); }};
  return {
      {"experts_wrongly_divided",
       Cause::wrong_scale,
       "Experts' gradients are divided by the number of their replicas, and not by all data ranks.",
       kParameters | kStep,
       {trained},
       divided_by_wrong_group,
       kExample},
      {"norm_omits_experts",
       Cause::wrong_clip_norm,
       "The norm covers the dense parameters alone.",
       kStep,
       {trained},
       [](Seams& seams, const Scope& scope) {
         seams.norm += [scope](parallel::NormPlan& plan) { plan.omit_experts = plan.omit_experts || scope.now(); };
       },
       kExample},
      {"local_router_gradient",
       Cause::backward_divergence,
       "The router gets a gradient from this rank's experts alone.",
       kStep,
       {dealt, several, needs::activations()},
       local_router_gradient,
       kExample},
      {"routed_to_local_experts",
       Cause::routing_mismatch,
       "A rank prefers its own experts, whatever their scores.",
       kStep,
       {dealt, choice},
       local_routing,
       kExample},
      {"auxiliary_loss_detached",
       Cause::backward_divergence,
       "The auxiliary loss is logged, but passes no gradient.",
       kStep,
       {balanced, needs::activations()},
       detached_tally,
       kExample},
  };
}

}  // namespace gradparity::faults
