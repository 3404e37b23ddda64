// The families that come with gradparity. Each is a `Family`, or loads one from a checkpoint.
#pragma once

#include <memory>

#include "reference/checkpoint.h"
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

}  // namespace gradparity::reference
