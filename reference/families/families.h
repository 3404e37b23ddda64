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

  std::optional<Checkpoint> checkpoint_;
};

}  // namespace gradparity::reference
