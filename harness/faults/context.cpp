// Faults of context parallelism.

#include "harness/faults/needs.h"

namespace gradparity::faults {
namespace {

using parallel::kCp;

constexpr const char* kGathered = R"({
  "data": {"sequence": 12}, "layouts": ["cp=2", "cp=3", "fsdp=2,cp=2", "cp=2,tp=2,sp"]
})";
constexpr const char* kRing = R"({
  "data": {"sequence": 12}, "sharding": {"attention": "ring"}, "layouts": ["cp=2", "cp=3", "ddp=2,cp=2"]
})";

}  // namespace

Faults context_faults() {
  const Need cut = needs::several("cp > 1", kCp);
  const Need rotary{"rotary position embeddings", needs::buffers.met};
  return {
      {"stray_context_factor",
       Cause::wrong_scale,
       "The loss is multiplied by cp, to undo a mean that is in fact a sum.",
       kStep,
       {cut},
       on(&Seams::weighting,
          [](const Scope& scope, auto& weighting) { weighting.backward *= scope.facts().size(kCp); }),
       kGathered},
      {"context_not_reduced",
       Cause::missing_sync,
       "Gradients are reduced over the data axes, and not over cp.",
       kStep,
       {cut},
       on(&Seams::route,
          [](const Scope&, const Shard&, auto& route) { route.axes = parallel::without(route.axes, kCp); }),
       kGathered},
      // The label at the end of each chunk is the next chunk's first token, which this rank does not have.
      {"labels_shifted_after_split",
       Cause::data_mismatch,
       "Labels are shifted within each chunk, so its last position has none.",
       kStep,
       {cut},
       on(&Seams::batch,
          [](const Scope& scope, reference::Batch& batch) {
            Tensor& labels = batch.at("labels");
            labels = labels.clone();
            labels.unflatten(1, {2 * Index{scope.facts().size(kCp)}, -1}).select(2, -1).fill_(reference::kIgnoredLabel);
          }),
       kGathered},
      {"positions_without_offset",
       Cause::forward_divergence,
       "Each rank rotates its positions as if they began the row.",
       kStep,
       {cut, rotary, needs::activations},
       on(&Seams::rotary_places,
          [](const Scope&, Tensor& places) { places = at::arange(places.size(0), places.options()); }),
       kGathered},
      {"local_causal_mask",
       Cause::forward_divergence,
       "Every block of keys is masked as if it were the rank's own.",
       kStep,
       {cut, needs::activations},
       on(&Seams::mask_places,
          [](const Scope&, Tensor& queries, Tensor& keys) { keys = queries.repeat({keys.size(0) / queries.size(0)}); }),
       kRing},
      {"key_gradients_not_returned",
       Cause::backward_divergence,
       "The backward pass of the keys' gather drops the other ranks' terms.",
       kStep,
       {cut, needs::activations},
       on(&Seams::return_key_gradients, [](const Scope&, bool& returns) { returns = false; }),
       kGathered},
  };
}

}  // namespace gradparity::faults
