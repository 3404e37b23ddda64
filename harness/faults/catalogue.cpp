#include "harness/faults/catalogue.h"

#include "harness/core/error.h"

namespace gradparity::faults {
namespace {

Facts facts_of(const scenario::Fault& limits, const RunSetup& job) {
  Facts facts{job, limits, parallel::place_parameters(job.model.blueprint(), job.layout, job.scenario.sharding)};
  std::erase_if(facts.chosen, [&](const Placement& placement) {
    const bool trained = placement.parameter->trainable && !placement.parameter->module.empty();
    return !trained || !(limits.parameters.empty() || covers_any(limits.parameters, placement.name()));
  });
  return facts;
}

}  // namespace

bool Scope::now() const {
  const std::vector<int>& ranks = facts_->limits.ranks;
  return in_this_step() && (ranks.empty() || std::ranges::count(ranks, rank_) > 0);
}

bool Scope::hits(const std::string& name) const {
  const Strings& patterns = facts_->limits.parameters;
  return now() && (patterns.empty() || covers_any(patterns, name) || covers_any(patterns, name + ".weight"));
}

const Faults& catalogue() {
  static const Faults kAll = [] {
    Faults all;
    for (const auto group :
         {reduction_faults, scaling_faults, clipping_faults, cast_faults, state_faults, arithmetic_faults,
          update_faults, pipeline_faults, context_faults, expert_faults, rank_faults}) {
      std::ranges::move(group(), std::back_inserter(all));
    }
    return all;
  }();
  return kAll;
}

const Fault& fault_named(const std::string& name, const std::string& where) {
  std::string word = squeeze(name);
  std::ranges::replace(word, '-', '_');
  const auto found = std::ranges::find(catalogue(), word, &Fault::name);
  if (found != catalogue().end()) return *found;
  Strings names;
  for (const Fault& fault : catalogue()) names.push_back(fault.name);
  throw InputError("{}: unknown fault \"{}\"; {} `gradparity faults` lists them", where, name, suggest(word, names));
}

void check_faults(const scenario::Scenario& scenario, const reference::Blueprint& blueprint) {
  for (std::size_t i = 0; i < scenario.faults.size(); ++i) {
    const scenario::Fault& limits = scenario.faults[i];
    const std::string where = fmt::format("{}: faults[{}]", scenario.where(), i);
    const Fault& fault = fault_named(limits.name, where);
    for (const auto& [limit, field, given] :
         {std::tuple(kParameters, "parameters", !limits.parameters.empty()),
          std::tuple(kRanks, "ranks", !limits.ranks.empty()), std::tuple(kStep, "step", limits.step.has_value()),
          std::tuple(kFactor, "factor", limits.factor.has_value())}) {
      if (given && (fault.limits & limit) == 0)
        throw InputError("{}.{}: the fault {} does not take it; remove it", where, field, fault.name);
    }
    if (limits.step && *limits.step >= scenario.train.steps) {
      throw InputError("{}.step: step {} never runs, as train.steps is {}; steps count from 0", where, *limits.step,
                       scenario.train.steps);
    }
    if (limits.factor == 1 && !fault.cause.empty())
      throw InputError("{}.factor: a factor of 1 changes nothing; give another", where);
    for (const std::string& pattern : limits.parameters) {
      const auto fits = [&](const std::string& name) { return covers(pattern, name); };
      if (std::ranges::any_of(blueprint.parameters(), fits, &reference::Parameter::name) ||
          std::ranges::any_of(blueprint.modules, fits))
        continue;
      throw InputError("{}.parameters: \"{}\" fits no parameter; {}", where, pattern,
                       suggest(pattern, blueprint.modules));
    }
  }
}

std::optional<std::string> obstacle(const std::vector<scenario::Fault>& faults, const RunSetup& job) {
  for (const scenario::Fault& limits : faults) {
    const Fault& fault = fault_named(limits.name, "faults");
    const Facts facts = facts_of(limits, job);
    for (int rank : limits.ranks) {
      if (rank >= job.layout.ranks())
        return fmt::format("the fault {} cannot apply: it needs a rank {}", fault.name, rank);
    }
    for (const Need& need : fault.needs) {
      if (!need.met(facts)) return fmt::format("the fault {} cannot apply: it needs {}", fault.name, need.words);
    }
  }
  return std::nullopt;
}

Seams attach(const std::vector<scenario::Fault>& faults, const RunSetup& job, int rank, const int& step) {
  Seams seams;
  for (const scenario::Fault& limits : faults) {
    fault_named(limits.name, "faults")
        .attach(seams, Scope(std::make_shared<const Facts>(facts_of(limits, job)), rank, step));
  }
  return seams;
}

std::string where_it_applies(const Fault& fault) {
  Strings words;
  for (const Need& need : fault.needs) words.push_back(need.words);
  return words.empty() ? "anywhere" : fmt::format("with {}", fmt::join(words, "; "));
}

// Which faults leave a run consistent with itself.
std::string why_it_needs_a_reference(const Fault& fault) {
  static const std::vector<std::pair<std::string, Strings>> kByReason{
      {"one factor is common to all gradients",
       {"scaled_gradient", "world_size_scale", "mean_instead_of_sum", "accumulation_divided_twice",
        "never_divided_by_tokens", "stray_context_factor"}},
      {"it lies in the model or the rows that the step begins with",
       {"untied_weights", "buffers_not_initialised", "buffers_cast", "dropped_microbatch",
        "labels_shifted_after_split"}},
      {"it lies in the forward pass or the loss",
       {"mean_of_means", "norm_output_dtype", "fp16_autocast", "local_amax", "same_dropout_everywhere",
        "bias_on_every_rank", "missing_output_sum", "detached_module", "positions_without_offset", "local_causal_mask",
        "routed_to_local_experts"}},
      {"it lies in the gradients of activations",
       {"missing_input_gradient_sum", "missing_sp_gradient_sum", "new_masks_in_recomputation", "stage_gradients_reused",
        "scaled_backward", "key_gradients_not_returned", "local_router_gradient", "auxiliary_loss_detached"}},
      {"it lies in the optimizer's arithmetic",
       {"scaled_learning_rate", "optimizer_state_lost", "local_block_mean", "master_weights_rounded"}},
  };
  for (const auto& [reason, names] : kByReason) {
    if (std::ranges::count(names, fault.name) > 0) return reason;
  }
  return "";
}

}  // namespace gradparity::faults
