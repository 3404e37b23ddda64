// Models, and the registry of their families.
#pragma once

#include <functional>
#include <memory>
#include <string>

#include "harness/core/fields.h"
#include "harness/scenario/scenario.h"
#include "reference/blueprint.h"
#include "reference/random.h"
#include "reference/tensor.h"

namespace gradparity::reference {

class Context;

// Inputs by name, with the rows in dimension 0.
using Batch = NamedTensors;

// These rows of every input, on `device`.
Batch select_rows(const Batch& batch, Range rows, at::Device device = at::kCPU);

constexpr Index kIgnoredLabel = -100;

// A model holds no weights and never changes once made, so ranks that are threads share one.
class Model {
 public:
  explicit Model(const scenario::Scenario& scenario) : data_(scenario.data), random_(scenario.seed) {}
  virtual ~Model() = default;

  const Blueprint& blueprint() const { return blueprint_; }
  const Strings& notes() const { return notes_; }       // for the report
  const scenario::Data& data() const { return data_; }  // with the path at which its file was found

  // A whole parameter or buffer: a new fp32 tensor on the CPU, which depends on the seed and the name alone.
  virtual Tensor initial(const std::string& name) const;

  // All rows of a step, on the CPU. By default "input_ids" and "labels" for a language model, [rows, sequence].
  virtual Batch batch(int step) const;

  // The number of terms in the loss of these rows. Every row has at least one.
  virtual Index terms(const Batch& batch) const;

  // The sum of the loss's terms, in fp32 or fp64. `batch` is on the context's device.
  virtual Tensor forward(Context& context, const Batch& batch) const = 0;

 protected:
  // The stream for one input of one step.
  Random random(int step, std::string_view input) const { return random_.fork("batch").fork(step).fork(input); }

  // [rows, sequence]: true at the positions that count in the loss, which in a ragged row are the first few.
  Tensor counted_positions(int step) const;

  Blueprint blueprint_;
  Strings notes_;
  scenario::Data data_;
  Index vocab_ = 0;  // for the default batch

 private:
  friend std::unique_ptr<Model> make_model(const scenario::Scenario& scenario);
  void read_text(const scenario::Scenario& scenario);

  Random random_;
  Tensor text_;  // [steps, rows, sequence + 1], from the scenario's file
};

// Reads a family's options, and notes each with its default filled in.
class Options {
 public:
  // Refuses keys other than `own` and those that all families share.
  Options(const Value& model, Strings own, Json& resolved);

  Index size(const std::string& key, Index fallback, Index most = kMostSize);  // at least 1
  double number(const std::string& key, double fallback, double least, double most);
  bool flag(const std::string& key, bool fallback);
  double dropout() { return number("dropout", 0, 0, kMostDropout); }
  Index layers(const std::string& key, Index fallback) { return size(key, fallback, kMostLayers); }

  static constexpr double kMostDropout = 0.95;
  static constexpr Index kMostLayers = 1024, kMostSize = Index{1} << 18, kMostTokens = Index{1} << 24;

 private:
  Value model_;
  Json& resolved_;
};

// Refuses `field` unless `part` divides `whole`.
void require_divides(const Value& field, Index part, std::string_view whole_name, Index whole);

// Makes a model from the scenario's "model" object. Throws InputError.
using Family = std::function<std::unique_ptr<Model>(const Value& model, const scenario::Scenario& scenario)>;

// Adds a family for scenarios to name, in lower case. Call it before any run starts.
void register_family(const std::string& name, Family family);

// The scenario's model, with LoRA, float8 and freezing applied. Throws InputError if the options are wrong, a layout
// does not fit, a pattern fits nothing, or nothing is left to train.
std::unique_ptr<Model> make_model(const scenario::Scenario& scenario);

}  // namespace gradparity::reference
