// A model described as data: all that an engine needs to know to shard it.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "harness/core/box.h"
#include "harness/core/json.h"
#include "harness/core/text.h"
#include "harness/scenario/scenario.h"

namespace gradparity::reference {

struct Parameter {
  enum class Kind : std::uint8_t { weight, bias, lora_a, lora_b };

  std::string name;
  Shape shape;
  std::string module;  // the module that reads it: X for X.weight and X.lora_a.weight alike; empty if none does
  Kind kind = Kind::weight;
  bool trainable = true;
  bool shared = false;  // tied: also used outside `module`
  int output_dim = 0;   // the dimension that counts neurons or tokens: 1 for a transposed linear's weight
  Index head_dim = 0;   // the neurons in one attention head, or 0 if they form none
  scenario::Grouping grouping = scenario::Grouping::whole;  // Adam-mini's default
  double mean = 0, deviation = 0.1;                         // of the initial values
};

// Buffers are fp32 in every precision, and whole on every rank.
struct Buffer {
  std::string name;
  Shape shape;
};

// Owns NAME.weight and NAME.bias; with LoRA also NAME.lora_a.weight [rank, in] and NAME.lora_b.weight [out, rank].
struct Linear {
  std::string name;
  Index in = 0, out = 0;
  bool bias = false;
  bool transposed = false;  // the weight is [in, out], as in GPT-2's Conv1D, and not [out, in]
  Index head_dim = 0;       // where the outputs are attention heads
  scenario::Grouping grouping = scenario::Grouping::neuron;
  double lora_scale = 0;  // alpha / rank, or 0 without LoRA
  bool float8 = false;
  bool routes = false;  // a router, which float8 leaves alone
  // The expert that it belongs to. It then takes [tokens, in], and its sum over tp comes at the end of the mixture.
  std::optional<Index> expert;
};

// What tensor parallelism does to a module.
enum class Style : std::uint8_t {
  region,      // takes replicated inputs, sees local heads or features inside, and returns what its row linears do
  column,      // a linear whose outputs are cut
  row,         // a linear whose inputs are cut, so that its products are partial sums
  vocabulary,  // an embedding or a loss head whose weight [vocab, dim] is cut by token
};

struct PlanEntry {
  std::string pattern;  // matches modules
  Style style = Style::region;
  Shape segments;  // the sizes of a column linear's fused outputs, each cut by itself; empty if it has one
};

// A size that tensor parallelism cuts: tp must divide it, or else only be no larger.
struct SizeCheck {
  std::string field;  // "model.heads"
  Index size = 0;
  bool divides = true;
};

class Blueprint {
 public:
  std::vector<Buffer> buffers;
  Strings modules;                // every name that passes through Context::module, outer before inner
  Strings blocks;                 // the repeated modules
  std::set<std::string> watched;  // modules whose first input and output are [rows, sequence, dim], outside regions
  std::vector<PlanEntry> plan;    // empty: no tensor parallelism
  std::vector<SizeCheck> size_checks;
  bool sequence_parallel = false;  // if so, all tensors outside regions have the scenario's data.sequence positions
  bool language = false;           // the loss is Context::lm_loss
  bool pipelined = false;          // the forward pass is Context::pipeline, whose layers are the blocks
  bool context_parallel = false;   // all that depends on a position goes through the context, as `attend` does
  Index experts = 0;               // in each mixture. A module's second output is then a tally: see mixture.cpp.
  Json options;                    // the scenario's "model", with the defaults filled in
  Index top_k = 0;                 // the experts that a token takes
  double aux_loss = 0;             // the weight of the loss that spreads the tokens over them

  const std::vector<Parameter>& parameters() const { return parameters_; }  // in order of first use
  const Parameter* find(const std::string& name) const;
  const Parameter& parameter(const std::string& name) const;
  const std::map<std::string, Linear>& linears() const { return linears_; }
  const PlanEntry* planned(const std::string& module) const;  // the first entry that matches, or null

  std::optional<Index> expert_of(const Parameter& parameter) const;

  // Each pattern picks the outermost modules that it matches: "layers.*" is the layers, and not all that they hold.
  Strings matching(const Strings& patterns) const;
  Strings units(const scenario::Sharding& sharding) const;  // FSDP's; parameters in none of them form the root unit
  Strings recomputed(const scenario::Train& train) const;

  // Why the model cannot run under this layout, as "field: problem; remedy". Nothing if it can.
  std::optional<std::string> obstacle(const scenario::Layout& layout, const scenario::Data& data) const;

  // For families. Each but `add` also lists the module.
  Parameter& add(Parameter parameter);
  void add_module(const std::string& name, bool watch = false);
  void add_block(const std::string& name);
  void add_linear(const Linear& linear);
  void add_norm(const std::string& name, Index dim, bool bias, bool watch = false);
  void add_embedding(const std::string& name, Index count, Index dim, bool tied);

  // The loss head of a language model. Returns the name of its weight, which is the embedding's if that is tied.
  std::string add_head(const std::string& name, const std::string& embedding);

  // For the options that all families share. The patterns cover names.
  void freeze(const Strings& patterns);
  void add_lora(const Strings& targets, Index rank, double alpha);  // and freezes everything else
  void use_float8(const Strings& targets);

 private:
  std::vector<Parameter> parameters_;
  std::map<std::string, std::size_t> positions_;
  std::map<std::string, Linear> linears_;
};

}  // namespace gradparity::reference
