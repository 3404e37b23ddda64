// Values that pass through a narrower type than the scenario says.

#include "harness/faults/needs.h"

namespace gradparity::faults {
namespace {

using reference::Tensors;
using scenario::Precision;

// Autocast inside each module, with the policy casting its outputs back: nothing shows in the forward pass.
void fp16_autocast(Seams& seams, const Scope& /*scope*/) {
  seams.precision += [](Precision& precision) { precision.autocast = DType::fp16; };
  seams.module_output += [](const std::string&, Tensors& outputs) {
    for (Tensor& output : outputs) output = output.dim() > 0 ? output.to(at::kBFloat16) : output;
  };
}

// The norms whose outputs are captured.
Strings watched_norms(const Facts& facts) {
  Strings norms;
  for (const std::string& module : facts.blueprint().watched) {
    const bool chosen = facts.limits.parameters.empty() || covers_any(facts.limits.parameters, module);
    if (chosen && matches_any({"*norm", "*norm?", "*.ln_f"}, module)) norms.push_back(module);
  }
  return norms;
}

void norm_output_dtype(Seams& seams, const Scope& scope) {
  seams.module_output += [scope, norms = watched_norms(scope.facts())](const std::string& module, Tensors& outputs) {
    if (scope.now() && std::ranges::count(norms, module) > 0) outputs[0] = outputs[0].to(at::kHalf);
  };
}

}  // namespace

Faults cast_faults() {
  return {
      {"narrow_reduce",
       Cause::cast_mismatch,
       "Gradients are reduced in bf16.",
       kParameters | kStep,
       {needs::reduction,
        {"reduction in fp32 or fp64",
         [](const Facts& f) {
           return f.any([&](const Placement& p) { return size_of(f.job.precision.policy(p.name()).reduce) > 2; });
         }}},
       on(&Seams::route,
          [](const Scope& scope, const Shard& shard, parallel::Route& route) {
            if (scope.hits(shard.name())) route.dtype = DType::bf16;
          })},
      {"narrow_accumulation",
       Cause::cast_mismatch,
       "Microbatches' gradients are added up in bf16.",
       0,
       {needs::microbatches,
        {"accumulation in fp32 or fp64", [](const Facts& f) { return size_of(f.job.precision.accumulate) > 2; }}},
       on(&Seams::precision, [](const Scope&, Precision& precision) { precision.accumulate = DType::bf16; })},
      {"buffers_cast",
       Cause::cast_mismatch,
       "A cast of the whole model rounds its buffers to bf16.",
       0,
       {needs::buffers},
       on(&Seams::initial,
          [](const Scope& scope, const std::string& name, Tensor& whole) {
            if (whole.defined() && scope.facts().blueprint().find(name) == nullptr) whole = whole.to(at::kBFloat16);
          })},
      {"master_weights_rounded",
       Cause::cast_mismatch,
       "The updated master weights pass through bf16.",
       kParameters | kStep,
       {needs::trained},
       on(&Seams::after_update,
          [](const Scope& scope, Rank& rank) {
            for (const Shard& shard : rank.shards()) {
              if (shard.trainable() && scope.hits(shard.name())) shard.weight.copy_(shard.weight.to(at::kBFloat16));
            }
          })},
      {"fp16_autocast",
       Cause::cast_mismatch,
       "An fp16 autocast runs over a bf16 policy with no loss scaling, so small gradients underflow.",
       0,
       {{"bf16 without autocast",
         [](const Facts& f) { return f.job.precision.compute == DType::bf16 && !f.job.precision.autocast; }},
        {"small gradients: train.loss_weight <= 0.01",
         [](const Facts& facts) { return facts.job.scenario.train.loss_weight <= 0.01; }},
        needs::activations},
       fp16_autocast,
       R"({"train": {"loss_weight": 0.001}})"},
      {"norm_output_dtype",
       Cause::cast_mismatch,
       "A norm returns fp16.",
       kParameters | kStep,
       {{"norms that return another dtype",
         [](const Facts& f) { return f.job.precision.compute != DType::fp16 || f.job.precision.autocast; }},
        {"a norm whose output is captured",
         [](const Facts& facts) { return facts.job.activations && !watched_norms(facts).empty(); }}},
       norm_output_dtype},
  };
}

}  // namespace gradparity::faults
