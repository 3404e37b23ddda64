// A scenario: the model, data and step to check, and the layouts and precisions to check them under.
// Reading checks all that needs no model; `reference::make_model` checks the rest.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "harness/core/box.h"
#include "harness/core/dtype.h"
#include "harness/core/files.h"
#include "harness/core/json.h"
#include "harness/core/text.h"
#include "harness/scenario/layout.h"
#include "harness/scenario/precision.h"

namespace gradparity::scenario {

constexpr int kFormat = 1;

struct Data {
  Index batch = 8;  // rows in a step, over all ranks and microbatches
  Index sequence = 32;
  bool ragged = true;  // rows have different numbers of loss terms
  std::string file;    // of token ids; empty for random ones
};

// Which elements share one of Adam-mini's second moments.
enum class Grouping : std::uint8_t { head, neuron, whole, adam };

struct Group {
  std::string parameters;  // a pattern that covers them; a later group wins
  Grouping by = Grouping::whole;
};

struct Optimizer {
  enum class Kind : std::uint8_t { sgd, adamw, adam_mini };
  Kind kind = Kind::adamw;
  double lr = 1e-3, momentum = 0.9, beta1 = 0.9, beta2 = 0.95, eps = 1e-8, weight_decay = 0.1;
  std::vector<Group> groups;
};

struct Train {
  int steps = 2, accumulation = 2;
  double max_norm = 0.1;  // 0: no clipping
  Optimizer optimizer;
  Strings freeze;                 // patterns that cover parameters
  Strings recompute;              // patterns that match modules
  bool recompute_blocks = false;  // "recompute": true; see Blueprint::recomputed
  double label_smoothing = 0;
  int loss_chunks = 1;
  double loss_weight = 1;      // a constant factor on the loss
  bool common_weights = true;  // all runs start each step from the same weights
};

struct Sharding {
  enum class Fsdp : std::uint8_t { per_parameter, flat, no_shard };
  Fsdp fsdp = Fsdp::per_parameter;
  std::optional<Strings> units;  // patterns that match modules; by default the model's blocks. See Blueprint::units.
  Strings ddp_modules;           // patterns that match modules which FSDP leaves to DDP
  Strings ignored;               // patterns that cover parameters which FSDP leaves whole, to be reduced apart
  bool reshard_after_forward = true;
  Index bucket_bytes = 32768;
  enum class Schedule : std::uint8_t { one_forward_one_backward, gpipe };
  Schedule schedule = Schedule::one_forward_one_backward;  // under pp
  enum class Attention : std::uint8_t { gathered, ring };
  Attention attention = Attention::gathered;  // under cp
};

struct Capture {
  std::optional<bool> activations;  // unset: the engine decides
  std::optional<DType> truth;       // fp64 or fp32; likewise
};

// What is empty or unset does not limit the fault.
struct Fault {
  std::string name;
  Strings parameters;  // patterns that cover them
  std::vector<int> ranks;
  std::optional<int> step;
  std::optional<double> factor;
};

// The outcome that `--expect` asks for. What is empty or unset may be anything.
struct Expect {
  std::string verdict;  // pass, fail or inconclusive
  std::string cause, axis;
  std::optional<double> factor;
  std::string module;  // a pattern
  Strings tensors;     // patterns of capture keys
  std::optional<int> step;
};

struct Scenario {
  Path source;  // for messages and relative paths; empty if it came from no file
  std::string name, description, origin;
  Json model;  // as written; Blueprint::options has it with the defaults filled in
  Data data;
  Train train;
  Sharding sharding;
  Capture capture;
  std::vector<Precision> precisions;
  std::vector<Layout> layouts;  // empty: those of default_layouts() that fit
  std::vector<Fault> faults;
  std::optional<Expect> expect;
  Index seed = 0;

  std::string where() const { return source.empty() ? "scenario" : source.string(); }

  // Whether the batch divides among this layout's data ranks and the microbatches. True of all of `layouts`.
  bool batch_fits(const Layout& layout) const {
    return data.batch % (Index{layout.data_ranks()} * train.accumulation) == 0;
  }
};

// Values from the command line. They replace the scenario's before defaults are resolved.
struct Flags {
  Strings layouts, precisions, faults;  // a precision may also be the name of one that the scenario defines
  std::optional<Index> seed;
  std::optional<Index> layers;
  std::string data;           // a file of token ids
  int ranks = kDefaultRanks;  // where the scenario names neither layouts nor a batch, its batch divides among these too
};

// Both take a scenario, or a saved report, which stands for its scenario. A path may also be a Hugging Face model's
// config.json, folder or hub id, which stands for the default scenario of that model. They throw InputError.
Scenario read_scenario(const Path& path, const Flags& flags = {});
Scenario parse_scenario(const Json& json, const Path& source = {}, const Flags& flags = {});

// Whether nothing in this precision is finer than fp32.
bool allows_fp32_truth(const Precision& precision);

// With every default filled in. Parsing it gives the same scenario.
Json to_json(const Scenario& scenario);

// The spellings of the enumerators, in their order.
inline const Strings kOptimizerNames{"sgd", "adamw", "adam_mini"};
inline const Strings kGroupingNames{"head", "neuron", "whole", "adam"};
inline const Strings kFsdpNames{"per_parameter", "flat", "no_shard"};
inline const Strings kScheduleNames{"1f1b", "gpipe"};
inline const Strings kAttentionNames{"gathered", "ring"};

using core::name_of;
inline const std::string& name_of(Optimizer::Kind kind) { return kOptimizerNames[static_cast<std::size_t>(kind)]; }
inline const std::string& name_of(Grouping by) { return kGroupingNames[static_cast<std::size_t>(by)]; }
inline const std::string& name_of(Sharding::Fsdp mode) { return kFsdpNames[static_cast<std::size_t>(mode)]; }

}  // namespace gradparity::scenario
