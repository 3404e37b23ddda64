// Runs that start from other parameters, weights or buffers than the reference.

#include "harness/faults/needs.h"

namespace gradparity::faults {
namespace {

const reference::Parameter* tied_weight(const Facts& facts) {
  const auto& parameters = facts.blueprint().parameters();
  const auto found = std::ranges::find_if(parameters, &reference::Parameter::shared);
  return found == parameters.end() || !facts.blueprint().language ? nullptr : &*found;
}

void untied_weights(Seams& seams, const Scope& scope) {
  const reference::Parameter* tied = tied_weight(scope.facts());
  const std::string head = scope.facts().blueprint().modules.back(), copy = head + ".weight";
  seams.blueprint += [=](reference::Blueprint& blueprint) {
    blueprint.add(
        {.name = copy, .shape = tied->shape, .module = head, .trainable = tied->trainable, .grouping = tied->grouping});
  };
  seams.initial += [=](const std::string& name, Tensor& whole) {
    whole = name == copy ? scope.job().model.initial(tied->name) : whole;
  };
  seams.head_weight += [=](const std::string&, std::string& weight) { weight = copy; };
}

}  // namespace

Faults state_faults() {
  return {
      {"untied_weights",
       Cause::structure,
       "Sharding leaves the embedding and the head as two parameters.",
       0,
       {{"tied weights", [](const Facts& facts) { return tied_weight(facts) != nullptr; }}},
       untied_weights,
       R"({"model": {"tied": true}})"},
      // Any other draw from the same distribution serves as another seed's.
      {"seed_per_replica",
       Cause::initial_state,
       "Each replica initialises from its own seed, and nothing is broadcast.",
       kParameters,
       {needs::several("ddp > 1", parallel::kDdp)},
       on(&Seams::initial,
          [](const Scope& scope, const std::string& name, Tensor& whole) {
            if (scope.facts().blueprint().find(name) != nullptr && scope.hits(name))
              whole = whole.roll(scope.index(parallel::kDdp[0]));
          })},
      {"buffers_not_initialised",
       Cause::initial_state,
       "Buffers are left at zero after the model is materialised.",
       kRanks,
       {needs::buffers},
       on(&Seams::initial,
          [](const Scope& scope, const std::string& name, Tensor& whole) {
            if (whole.defined() && scope.facts().blueprint().find(name) == nullptr) whole = at::zeros_like(whole);
          })},
  };
}

}  // namespace gradparity::faults
