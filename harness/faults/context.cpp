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

// The label at the end of each chunk is the next chunk's first token, which this rank does not have.
void shift_after_split(Seams& seams, const Scope& scope) {
  seams.batch += [scope](reference::Batch& batch) {
    if (!scope.now()) return;
    Tensor& labels = batch.at("labels");
    labels = labels.clone();
    labels.unflatten(1, {2 * Index{scope.facts().size(kCp)}, -1}).select(2, -1).fill_(reference::kIgnoredLabel);
  };
}

void counted_from_zero(Tensor& places) { places = at::arange(places.size(0), places.options()); }

}  // namespace

Faults context_faults() {
  const Need cut = needs::several("cp > 1", kCp);
  const Need rotary{"rotary position embeddings", needs::buffers().met};
  return {
      {"stray_context_factor",
       Cause::wrong_scale,
       "The loss is multiplied by cp, to undo a mean that is in fact a sum.",
       kStep,
       {cut},
       [](Seams& seams, const Scope& scope) {
         seams.weighting += [scope](parallel::Weighting& weighting) {
           weighting.backward *= scope.now() ? scope.facts().size(kCp) : 1;
         };
       },
       kGathered},
      {"context_not_reduced",
       Cause::missing_sync,
       "Gradients are reduced over the data axes, and not over cp.",
       kStep,
       {cut},
       [](Seams& seams, const Scope& scope) {
         seams.route += [scope](const Shard&, parallel::Route& route) {
           if (scope.now()) route.axes = parallel::without(route.axes, kCp);
         };
       },
       kGathered},
      {"labels_shifted_after_split",
       Cause::data_mismatch,
       "Labels are shifted within each chunk, so its last position has none.",
       kStep,
       {cut},
       shift_after_split,
       kGathered},
      {"positions_without_offset",
       Cause::forward_divergence,
       "Each rank rotates its positions as if they began the row.",
       kStep,
       {cut, rotary, needs::activations()},
       [](Seams& seams, const Scope& scope) {
         seams.rotary_places += [scope](Tensor& places) {
           if (scope.now()) counted_from_zero(places);
         };
       },
       kGathered},
      {"local_causal_mask",
       Cause::forward_divergence,
       "Every block of keys is masked as if it were the rank's own.",
       kStep,
       {cut, needs::activations()},
       [](Seams& seams, const Scope& scope) {
         seams.mask_places += [scope](Tensor& queries, Tensor& keys) {
           if (scope.now()) keys = queries.repeat({keys.size(0) / queries.size(0)});
         };
       },
       kRing},
      {"key_gradients_not_returned",
       Cause::backward_divergence,
       "The backward pass of the keys' gather drops the other ranks' terms.",
       kStep,
       {cut, needs::activations()},
       [](Seams& seams, const Scope& scope) {
         seams.return_key_gradients += [scope](bool& returns) { returns = returns && !scope.now(); };
       },
       kGathered},
  };
}

}  // namespace gradparity::faults
