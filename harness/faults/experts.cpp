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

// A family of the user's may tell it through its options alone.
Index top_k_of(const Facts& facts) { return facts.blueprint().options.value("top_k", facts.blueprint().top_k); }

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
       on_gradients([](const Scope& scope, const Shard& shard, Rank&) {
         if (shard.placement.owner) shard.grad.mul_(scope.facts().size(kEp));
       }),
       kExample},
      {"norm_omits_experts",
       Cause::wrong_clip_norm,
       "The norm covers the dense parameters alone.",
       kStep,
       {trained},
       on(&Seams::norm, [](const Scope&, parallel::NormPlan& plan) { plan.omit_experts = true; }),
       kExample},
      {"local_router_gradient",
       Cause::backward_divergence,
       "The router gets a gradient from this rank's experts alone.",
       kStep,
       {dealt, several, needs::activations},
       on(&Seams::gates,
          [](const Scope& scope, Tensor& gates, const Tensor& chosen) {
            gates = at::where(is_local(chosen, scope), gates, gates.detach());
          }),
       kExample},
      {"routed_to_local_experts",
       Cause::routing_mismatch,
       "A rank prefers its own experts, whatever their scores.",
       kStep,
       {dealt, choice},
       on(&Seams::router_logits,
          [](const Scope& scope, Tensor& logits) {
            const Tensor experts = at::arange(logits.size(-1), logits.options().dtype(at::kLong));
            logits = logits.masked_fill(~is_local(experts, scope), -HUGE_VAL);
          }),
       kExample},
      {"auxiliary_loss_detached",
       Cause::backward_divergence,
       "The auxiliary loss is logged, but passes no gradient.",
       kStep,
       {balanced, needs::activations},
       on(&Seams::module_output,
          [](const Scope& scope, const std::string& module, reference::Tensors& outputs) {
            const bool mixture =
                outputs.size() > 1 && std::ranges::count(scope.facts().blueprint().blocks, module) == 0;
            if (mixture && scope.hits(module)) outputs[1] = outputs[1].detach();
          }),
       kExample},
  };
}

}  // namespace gradparity::faults
