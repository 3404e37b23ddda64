// Gradients that are off by a factor, or that weigh the rows wrongly.

#include "harness/faults/needs.h"

namespace gradparity::faults {
namespace {

using parallel::kData;
using parallel::kTp;
using parallel::Weighting;

auto scale_all(double (*factor)(const Scope&)) {
  return [factor](Seams& seams, const Scope& scope) {
    seams.unscale += [factor, scope](double& unscale) { unscale *= scope.now() ? factor(scope) : 1; };
  };
}

void scaled_gradient(Seams& seams, const Scope& scope) {
  seams.after_backward += [scope](Rank& rank) {
    for (const Shard& shard : rank.shards()) {
      if (shard.grad.defined() && scope.hits(shard.name())) shard.grad.mul_(scope.factor(2));
    }
  };
}

bool complete_on_each_tp_rank(const Placement& placement) { return !placement.dim && !placement.partial; }

void complete_gradients_summed(Seams& seams, const Scope& scope) {
  seams.after_backward += [scope](Rank& rank) {
    for (const Shard& shard : rank.shards()) {
      if (shard.grad.defined() && complete_on_each_tp_rank(shard.placement) && scope.hits(shard.name())) {
        rank.collectives().all_reduce(shard.grad, kTp);
      }
    }
  };
}

void mean_of_means(Seams& seams, const Scope& scope) {
  const double parts = scope.facts().size(parallel::kTokens) * scope.job().scenario.train.accumulation;
  seams.weighting += [scope, parts](Weighting& weighting) {
    if (scope.now()) weighting.loss = 1 / (parts * static_cast<double>(std::max<Index>(weighting.own_terms, 1)));
  };
}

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
  return [usual](Seams& seams, const Scope& scope) {
    seams.between_microbatches += [usual, scope](Rank& rank) {
      for (parallel::GradientBuffer* buffer : rank.gradient_buffers()) {
        for (std::size_t i = 0; i < buffer->shards().size(); ++i) {
          if (scope.hits(buffer->shards()[i]->name())) buffer->of(i).mul_(scope.factor(usual));
        }
      }
    };
  };
}

// Moves each microbatch's rows.
auto move_rows(Index (*begin)(const Scope&, const Range&)) {
  return [begin](Seams& seams, const Scope& scope) {
    seams.rows += [begin, scope](std::vector<Range>& rows) {
      for (Range& range : rows) {
        if (scope.now()) range = {begin(scope, range), begin(scope, range) + range.size()};
      }
    };
  };
}

}  // namespace

Faults scaling_faults() {
  return {
      {"scaled_gradient",
       Cause::wrong_scale,
       "Gradients are multiplied by a factor, 2 by default.",
       kParameters | kRanks | kStep | kFactor,
       {needs::trained()},
       scaled_gradient},
      {"world_size_scale",
       Cause::wrong_scale,
       "A mean over the data ranks is undone with the world size.",
       kStep,
       {needs::tp()},
       scale_all([](const Scope& scope) -> double { return scope.facts().size(kTp); })},
      {"mean_instead_of_sum",
       Cause::wrong_scale,
       "A loss that is already weighted by all tokens is averaged over the data ranks.",
       kStep,
       {needs::data_ranks()},
       scale_all([](const Scope& scope) { return 1.0 / scope.facts().size(kData); })},
      {"accumulation_divided_twice",
       Cause::wrong_scale,
       "A loss that is already weighted by all tokens is divided by the microbatches.",
       kStep,
       {needs::microbatches()},
       [](Seams& seams, const Scope& scope) {
         seams.weighting += [scope](Weighting& weighting) {
           weighting.loss /= scope.now() ? scope.job().scenario.train.accumulation : 1;
         };
       }},
      {"never_unscaled",
       Cause::wrong_scale,
       "The loss scale is never taken out of the gradients.",
       kStep,
       {needs::scaler()},
       [](Seams& seams, const Scope& scope) {
         seams.unscale += [scope](double& unscale) { unscale = scope.now() ? 1 : unscale; };
       }},
      {"complete_gradients_summed",
       Cause::wrong_scale,
       "Gradients that are already complete on each tp rank are summed over tp.",
       kParameters | kStep,
       {needs::tp(),
        {"a replicated weight outside the heads, and no sp",
         [](const Facts& facts) { return facts.any(complete_on_each_tp_rank); }}},
       complete_gradients_summed},
      {"mean_of_means",
       Cause::loss_weighting,
       "Each rank and microbatch averages over its own tokens.",
       kStep,
       {{"ranks or microbatches with unequal numbers of tokens", unequal_terms}},
       mean_of_means},
      {"dropped_microbatch",
       Cause::data_mismatch,
       "The loop stops one microbatch early.",
       kStep,
       {needs::microbatches()},
       [](Seams& seams, const Scope& scope) {
         seams.rows +=
             [scope](std::vector<Range>& rows) { rows.resize(rows.size() - (scope.now() && rows.size() > 1 ? 1 : 0)); };
       }},
      {"zeroed_between_microbatches",
       Cause::wrong_accumulation,
       "Gradients are zeroed before every microbatch, so only the last one counts.",
       kParameters | kStep,
       {needs::trained(), needs::microbatches()},
       scale_accumulated(0)},
      {"rescaled_accumulation",
       Cause::wrong_accumulation,
       "What has accumulated is multiplied by a factor, 0.5 by default, between the microbatches.",
       kParameters | kStep | kFactor,
       {needs::trained(), needs::microbatches()},
       scale_accumulated(0.5)},
      {"same_rows_everywhere",
       Cause::data_mismatch,
       "The loader is not sharded, so every data rank reads the first one's rows.",
       kStep,
       {needs::data_ranks()},
       move_rows([](const Scope& scope, const Range& range) {
         return range.begin - range.begin % (range.size() * scope.facts().size(kData));
       })},
      {"rows_by_global_rank",
       Cause::data_mismatch,
       "The loader is sharded by the global rank, so tp ranks read different rows.",
       kStep,
       {needs::tp(),
        {"more than one data rank or microbatch",
         [](const Facts& f) { return f.size(kData) * f.job.scenario.train.accumulation > 1; }}},
       move_rows([](const Scope& scope, const Range& range) {
         return (range.begin + range.size() * scope.index(kTp[0])) % scope.job().scenario.data.batch;
       })},
  };
}

}  // namespace gradparity::faults
