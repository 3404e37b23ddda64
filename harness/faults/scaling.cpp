// Gradients that are off by a factor, or that weigh the rows wrongly.

#include "harness/faults/needs.h"

namespace gradparity::faults {
namespace {

using parallel::kData;
using parallel::kTp;
using parallel::Weighting;

bool complete_on_each_tp_rank(const Placement& placement) { return !placement.dim && !placement.partial; }

// Whether some rank's microbatch has more terms than another's.
bool unequal_terms(const Facts& facts) {
  const scenario::Scenario& scenario = facts.job.scenario;
  const Index parts = Index{facts.size(kData)} * scenario.train.accumulation;
  const reference::Batch batch = facts.job.model.batch(facts.limits.step.value_or(0));
  std::set<Index> counts;
  for (Index part = 0; part < parts; ++part) {
    counts.insert(facts.job.model.terms(reference::select_rows(batch, balanced(scenario.data.batch, parts, part))));
  }
  return counts.size() > 1;
}

// Multiplies what the earlier microbatches have left in the gradient buffers.
auto scale_accumulated(double usual) {
  return on(&Seams::between_microbatches, [usual](const Scope& scope, Rank& rank) {
    for (parallel::GradientBuffer* buffer : rank.gradient_buffers()) {
      for (std::size_t i = 0; i < buffer->shards().size(); ++i) {
        if (scope.hits(buffer->shards()[i]->name())) buffer->of(i).mul_(scope.factor(usual));
      }
    }
  });
}

// Moves each microbatch's rows.
auto move_rows(Index (*begin)(const Scope&, const Range&)) {
  return on(&Seams::rows, [begin](const Scope& scope, std::vector<Range>& rows) {
    for (Range& range : rows) range = {begin(scope, range), begin(scope, range) + range.size()};
  });
}

}  // namespace

Faults scaling_faults() {
  return {
      {"scaled_gradient",
       Cause::wrong_scale,
       "Gradients are multiplied by a factor, 2 by default.",
       kParameters | kRanks | kStep | kFactor,
       {needs::trained},
       on_gradients([](const Scope& scope, const Shard& shard, Rank&) { shard.grad.mul_(scope.factor(2)); })},
      {"world_size_scale",
       Cause::wrong_scale,
       "A mean over the data ranks is undone with the world size.",
       kStep,
       {needs::tp},
       on(&Seams::unscale, [](const Scope& scope, double& factor) { factor *= scope.facts().size(kTp); })},
      {"mean_instead_of_sum",
       Cause::wrong_scale,
       "A loss that is already weighted by all tokens is averaged over the data ranks.",
       kStep,
       {needs::data_ranks},
       on(&Seams::unscale, [](const Scope& scope, double& factor) { factor /= scope.facts().size(kData); })},
      {"accumulation_divided_twice",
       Cause::wrong_scale,
       "A loss that is already weighted by all tokens is divided by the microbatches.",
       kStep,
       {needs::microbatches},
       on(&Seams::weighting,
          [](const Scope& scope, Weighting& weighting) { weighting.loss /= scope.job().scenario.train.accumulation; })},
      {"never_unscaled",
       Cause::wrong_scale,
       "The loss scale is never taken out of the gradients.",
       kStep,
       {needs::scaler},
       on(&Seams::unscale, [](const Scope&, double& factor) { factor = 1; })},
      {"complete_gradients_summed",
       Cause::wrong_scale,
       "Gradients that are already complete on each tp rank are summed over tp.",
       kParameters | kStep,
       {needs::tp,
        {"a replicated weight outside the heads, and no sp",
         [](const Facts& facts) { return facts.any(complete_on_each_tp_rank); }}},
       on_gradients([](const Scope&, const Shard& shard, Rank& rank) {
         if (complete_on_each_tp_rank(shard.placement)) rank.collectives().all_reduce(shard.grad, kTp);
       })},
      {"mean_of_means",
       Cause::loss_weighting,
       "Each rank and microbatch averages over its own tokens.",
       kStep,
       {{"ranks or microbatches with unequal numbers of tokens", unequal_terms}},
       on(&Seams::weighting,
          [](const Scope& scope, Weighting& weighting) {
            const double parts = scope.facts().size(parallel::kTokens) * scope.job().scenario.train.accumulation;
            weighting.loss = 1 / (parts * static_cast<double>(std::max<Index>(weighting.own_terms, 1)));
          })},
      {"dropped_microbatch",
       Cause::data_mismatch,
       "The loop stops one microbatch early.",
       kStep,
       {needs::microbatches},
       on(&Seams::rows,
          [](const Scope&, std::vector<Range>& rows) { rows.resize(std::max<std::size_t>(rows.size() - 1, 1)); })},
      {"zeroed_between_microbatches",
       Cause::wrong_accumulation,
       "Gradients are zeroed before every microbatch, so only the last one counts.",
       kParameters | kStep,
       {needs::trained, needs::microbatches},
       scale_accumulated(0)},
      {"rescaled_accumulation",
       Cause::wrong_accumulation,
       "What has accumulated is multiplied by a factor, 0.5 by default, between the microbatches.",
       kParameters | kStep | kFactor,
       {needs::trained, needs::microbatches},
       scale_accumulated(0.5)},
      {"same_rows_everywhere",
       Cause::data_mismatch,
       "The loader is not sharded, so every data rank reads the first one's rows.",
       kStep,
       {needs::data_ranks},
       move_rows([](const Scope& scope, const Range& range) {
         return range.begin - range.begin % (range.size() * scope.facts().size(kData));
       })},
      {"rows_by_global_rank",
       Cause::data_mismatch,
       "The loader is sharded by the global rank, so tp ranks read different rows.",
       kStep,
       {needs::tp,
        {"more than one data rank or microbatch",
         [](const Facts& f) { return f.size(kData) * f.job.scenario.train.accumulation > 1; }}},
       move_rows([](const Scope& scope, const Range& range) {
         return (range.begin + range.size() * scope.index(kTp[0])) % scope.job().scenario.data.batch;
       })},
  };
}

}  // namespace gradparity::faults
