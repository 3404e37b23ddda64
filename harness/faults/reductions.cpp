// Gradients that are reduced twice, never, or over the wrong ranks.

#include "harness/faults/needs.h"

namespace gradparity::faults {
namespace {

using parallel::GradientBuffer;
using parallel::kData;
using parallel::kFsdp;
using parallel::kTp;
using parallel::Reduce;
using parallel::Route;
using parallel::Wrapper;

// All-reduces each slice of a gradient buffer that holds one of the fault's parameters, in the wire's dtype.
void reduce_again(Rank& rank, const Scope& scope, const AxisNames& axes, Reduce how, bool shards_only) {
  for (GradientBuffer* buffer : rank.gradient_buffers()) {
    for (const GradientBuffer::Slice& slice : buffer->slices()) {
      const auto hit = [&](const Shard* shard) {
        return scope.hits(shard->name()) && (!shards_only || shard->placement.wrapper == Wrapper::fsdp);
      };
      if (!std::ranges::any_of(slice.shards, hit)) continue;
      const Tensor values = buffer->flat().slice(0, slice.range.begin, slice.range.end);
      const Tensor wire =
          values.to(reference::scalar_type(scope.job().precision.policy(slice.shards[0]->name()).reduce));
      rank.collectives().all_reduce(wire, axes, how, GradientBuffer::keys_of(slice.shards));
      values.copy_(wire);
    }
  }
}

void double_all_reduce(Seams& seams, const Scope& scope) {
  seams.after_reduction += [scope](Rank& rank) {
    if (scope.facts().size(kData) > 1) return reduce_again(rank, scope, kData, Reduce::sum, false);
    for (GradientBuffer* buffer : rank.gradient_buffers()) {
      for (std::size_t i = 0; i < buffer->shards().size(); ++i) {
        const Shard& shard = *buffer->shards()[i];
        if (shard.placement.partial && scope.hits(shard.name()))
          rank.collectives().all_reduce(buffer->of(i), kTp, Reduce::sum, {shard.gradient_key()});
      }
    }
  };
}

// Sends one kind of reduction, of the parameters with these keepers, over other axes.
auto reroute(Route::Over over, const AxisNames& axes, std::optional<Wrapper> wrapper = std::nullopt) {
  return on(&Seams::route, [=](const Scope& scope, const Shard& shard, Route& route) {
    if (route.over == over && scope.hits(shard.name()) &&
        wrapper.value_or(shard.placement.wrapper) == shard.placement.wrapper)
      route.axes = axes;
  });
}

bool any_replicas(const Facts& facts) {
  return facts.any([&](const Placement& placement) { return has_replicas(facts, placement); });
}

bool any_partials(const Facts& facts) {
  return facts.any([&](const Placement& placement) { return has_partials(facts, placement); });
}

Need kept_by(Wrapper wrapper, const std::string& words) {
  return {words, [wrapper](const Facts& facts) {
            return facts.any([&](const Placement& p) { return p.wrapper == wrapper; });
          }};
}

// DDP's own convention: each rank scales up its loss, and the reduction takes the mean.
void sync_lost_in_accumulation(Seams& seams, const Scope& scope) {
  seams.sync += [scope](int microbatch, bool& sync) { sync = scope.now() ? microbatch == 0 : sync; };
  seams.weighting +=
      [scope](parallel::Weighting& weighting) { weighting.backward *= scope.now() ? scope.facts().size(kData) : 1; };
  seams.route += [scope](const Shard&, Route& route) {
    if (scope.now() && route.over == Route::Over::replicas) route.how = Reduce::avg;
  };
}

}  // namespace

Faults reduction_faults() {
  const Need hybrid{"ddp > 1 and fsdp > 1",
                    [](const Facts& f) { return f.size(parallel::kDdp) > 1 && f.size(kFsdp) > 1; }};
  return {
      {"double_all_reduce",
       Cause::double_reduction,
       "Finished gradients are all-reduced once more.",
       kParameters | kStep,
       {needs::reduction},
       double_all_reduce},
      {"shards_reduced_again",
       Cause::double_reduction,
       "Code meant for the parameters that FSDP ignores averages the sharded gradients too.",
       kParameters | kStep,
       {needs::fsdp_shards},
       on(&Seams::after_reduction,
          [](const Scope& scope, Rank& rank) { reduce_again(rank, scope, kFsdp, Reduce::avg, true); }),
       R"({"sharding": {"fsdp": "flat", "ignored": ["norm"]}})"},
      {"sync_on_wrong_group",
       Cause::double_reduction,
       "Hybrid sharding all-reduces over its shard group instead of its replica group.",
       kParameters | kStep,
       {hybrid, needs::fsdp_shards},
       reroute(Route::Over::replicas, kFsdp, Wrapper::fsdp)},
      {"missing_sync",
       Cause::missing_sync,
       "Replicas never reduce their gradients: over the data axes or, if none has replicas, over tp.",
       kParameters | kStep,
       {{"replicas that reduce a gradient: ddp > 1, or tp > 1 with sp or a replicated weight among the heads",
         [](const Facts& facts) { return any_replicas(facts) || any_partials(facts); }}},
       [](Seams& seams, const Scope& scope) {
         reroute(any_replicas(scope.facts()) ? Route::Over::replicas : Route::Over::tp, {})(seams, scope);
       }},
      {"missing_tp_sync",
       Cause::missing_sync,
       "Replicated weights keep each tp rank's partial gradient.",
       kParameters | kStep,
       {{"tp > 1 with sp or a replicated weight among the heads", any_partials}},
       reroute(Route::Over::tp, {})},
      {"sync_on_subgroup",
       Cause::missing_sync,
       "Whole weights are reduced over the shard group alone, and not over all data ranks.",
       kParameters | kStep,
       {hybrid, kept_by(Wrapper::ddp, "a parameter left to DDP")},
       reroute(Route::Over::replicas, kFsdp, Wrapper::ddp),
       R"({"sharding": {"ddp_modules": ["layers.0.mlp"]}})"},
      {"ignored_never_reduced",
       Cause::missing_sync,
       "Nothing reduces the parameters that FSDP ignores.",
       kParameters | kStep,
       {needs::data_ranks, kept_by(Wrapper::apart, "a parameter in sharding.ignored")},
       reroute(Route::Over::replicas, {}, Wrapper::apart),
       R"({"sharding": {"ignored": ["*_norm"]}})"},
      {"sync_lost_in_accumulation",
       Cause::missing_sync,
       "DDP syncs after the first microbatch instead of the last.",
       kStep,
       {needs::data_ranks, needs::microbatches, {"no fsdp", [](const Facts& facts) { return !facts.job.layout.fsdp; }}},
       sync_lost_in_accumulation},
      {"unit_never_reduced",
       Cause::missing_gradient,
       "An FSDP unit whose input needs no gradient never runs its reduction.",
       kStep,
       {{"fsdp", [](const Facts& facts) { return facts.job.layout.fsdp.has_value(); }},
        {"a model that starts frozen",
         [](const Facts& facts) { return !facts.blueprint().parameters()[0].trainable; }}},
       on(&Seams::reduce_late_unit, [](const Scope&, const std::string&, bool& reduce) { reduce = false; }),
       R"({"model": {"family": "speech_llama"}})"},
      {"detached_module",
       Cause::missing_gradient,
       "A module's output is detached: by default, the last block's last linear.",
       kParameters | kStep,
       {{"a trained linear",
         [](const Facts& facts) {
           return facts.any(
               [&](const Placement& p) { return facts.blueprint().linears().contains(p.parameter->module); });
         }}},
       [](Seams& seams, const Scope& scope) {
         const auto& chosen = scope.facts().chosen;
         const auto last = std::find_if(chosen.rbegin(), chosen.rend(), [&](const Placement& p) {
           return scope.facts().blueprint().linears().contains(p.parameter->module);
         });
         seams.module_output +=
             [scope, module = last->parameter->module](const std::string& name, reference::Tensors& outputs) {
               if (scope.now() && name == module) outputs[0] = outputs[0].detach();
             };
       }},
  };
}

}  // namespace gradparity::faults
