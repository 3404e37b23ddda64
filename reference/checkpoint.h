// The files that a scenario names: a Hugging Face model, and token ids.
#pragma once

#include <map>
#include <optional>
#include <string>

#include "harness/capture/safetensors.h"
#include "harness/core/fields.h"
#include "harness/scenario/scenario.h"
#include "reference/blueprint.h"
#include "reference/tensor.h"

namespace gradparity::reference {

// A config.json, and one or several safetensors files. With the config alone it has no weights.
// All that can be wrong with the folder is an InputError from the constructor, `allow`, `require` or `bind`.
class Checkpoint {
 public:
  // `model` is the scenario's "model" object. A relative path is sought beside the scenario, then in the working
  // folder, then as a hub id in the local cache.
  Checkpoint(const Value& model, const scenario::Scenario& scenario);

  const Path& folder() const { return folder_; }
  Value config() const { return {config_, config_file_.string()}; }
  const std::string& name() const { return name_; }  // finds it again from the working folder
  const Strings& notes() const { return notes_; }    // for the report
  std::vector<Path> files() const;                   // all that it is read from

  // Refuses, by name, any option besides `known` and those that no model's training step reads.
  void allow(const Strings& known) const;

  // Refuses any value of this option but the one that we implement.
  void require(const std::string& key, const Json& value) const;

  // Maps the files, and finds each of the blueprint's parameters in them, with or without `prefix`. Tensors that fit
  // `leftovers` are buffers that old versions saved; any other extra is refused.
  void bind(const Blueprint& blueprint, const std::string& prefix, const Strings& leftovers);

  // Before `bind`: the files may also hold each mixture's experts stacked, as transformers 5 does in memory. They are
  // then taken apart under these names.
  struct ExpertNames {
    std::string mixture, gate, up, down;
  };
  void expect_experts(ExpertNames names) { experts_ = std::move(names); }

  bool has(const std::string& name) const { return weights_.contains(name); }
  Tensor load(const std::string& name) const;  // a new fp32 tensor

 private:
  std::map<std::string, capture::Stored> read_tensors() const;

  Path folder_, config_file_;
  std::string name_;
  bool has_weights_ = true;
  Strings notes_;
  std::optional<ExpertNames> experts_;
  Json config_;
  std::map<std::string, capture::Stored> weights_;
};

// The file of token ids that a scenario's data names.
struct TokenRows {
  Tensor rows;       // [steps, batch, sequence + 1]: each row has the label of its last position too
  Path file;         // where it was found
  std::string note;  // for the report, if any
};

// The file is JSON: a list of ids, a list of such lists, which are joined, or an object with either as "input_ids".
// Rows follow each other, and overlap where the file is too short for that. Throws InputError.
TokenRows read_token_rows(const scenario::Scenario& scenario, Index vocab);

}  // namespace gradparity::reference
