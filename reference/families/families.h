// The families that come with gradparity, and the parts that they share. Each is a `Family`, or loads one from a
// checkpoint.
#pragma once

#include <memory>

#include "reference/checkpoint.h"
#include "reference/context.h"
#include "reference/model.h"

namespace gradparity::reference {

std::unique_ptr<Model> make_llama(const Value& model, const scenario::Scenario& scenario);
std::unique_ptr<Model> make_gpt2(const Value& model, const scenario::Scenario& scenario);
std::unique_ptr<Model> make_speech_llama(const Value& model, const scenario::Scenario& scenario);
std::unique_ptr<Model> make_dit(const Value& model, const scenario::Scenario& scenario);

// Also the models that are a Llama but for options: Qwen2, Qwen3, Mistral, Mixtral and Qwen3-MoE.
std::unique_ptr<Model> load_llama(Checkpoint checkpoint, const Value& model, const scenario::Scenario& scenario);
std::unique_ptr<Model> load_gpt2(Checkpoint checkpoint, const Value& model, const scenario::Scenario& scenario);

// A model whose weights may come from a checkpoint.
class Loadable : public Model {
 public:
  using Model::Model;

  Tensor initial(const std::string& name) const override {
    return checkpoint_ && checkpoint_->has(name) ? checkpoint_->load(name) : Model::initial(name);
  }

 protected:
  // The config's probability under `key`, unless the scenario's "dropout" replaces it. Notes either for the report.
  double checkpoint_dropout(const Value& model, const std::string& key, double fallback);

  // The config's number of layers under `key`, unless the scenario's "layers" keeps fewer. Adds the patterns of the
  // others' weights, which are numbered under `list`, to `leftovers`.
  Index checkpoint_layers(const Value& model, const std::string& key, const std::string& list, Strings& leftovers);

  std::optional<Checkpoint> checkpoint_;
};

// A mixture of experts, by default as in Mixtral.
struct Mixture {
  std::string router = "router";
  bool normalised = true;  // the chosen experts' weights add up to 1
};

// Call inside the module `name`, which holds the linear that routes. Returns the weighted outputs of each token's
// `top_k` experts, and the tally [rows, 2, experts]: each row's sum of the router's probabilities, and how many of its
// tokens chose each expert. Tallies add up over layers.
Tensors mix(Context& context, const std::string& name, const Tensor& x, Index top_k, const Expert& expert,
            const Mixture& mixture);

// Mixtral's load-balancing loss over these layers, of each row by itself so that no layout changes it. The rows' losses
// are summed, each times its number of positions.
Tensor balancing_loss(Context& context, const Tensor& tally, Index layers, Index sequence);

}  // namespace gradparity::reference
