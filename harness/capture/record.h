// What one rank recorded in one step: one file of a capture. docs/capture-format.md gives the meaning of each field.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "harness/capture/key.h"
#include "harness/capture/safetensors.h"
#include "harness/core/collective.h"
#include "harness/core/json.h"
#include "harness/core/text.h"

namespace gradparity::capture {

constexpr int kFormat = 1;
constexpr int kMostRanks = 65536;
constexpr std::size_t kMostAxes = 16;

GRADPARITY_ENUM(Partial, sum, avg);
using PartialAxes = std::map<std::string, Partial>;

// What is kept of a block in place of its values. NaNs and infinities are counted, and otherwise taken for zeros.
struct Sketch {
  Stored values;  // the buckets; except in a contribution, then the samples and the block's first values
  double squares = 0, absolutes = 0, peak = 0;
  Index nans = 0, infinities = 0;
};

// A stored tensor, and where it belongs.
struct Entry {
  std::string key;
  Stored stored;
  Shape shape;                // of the whole tensor; along `row_dim`, the stored rows
  Box box;                    // where the values lie; along `row_dim`, from 0
  std::optional<Range> flat;  // the stored values are this range of the flattened box
  PartialAxes partial;
  bool absent = false;
  std::optional<int> row_dim;
  std::optional<Index> row_offset;  // advisory
  double scale = 1;
  std::shared_ptr<const Sketch> sketch;  // with one, `stored` has the values' dtype and shape, but no data

  // An entry that holds all of a tensor.
  static Entry whole(const std::string& key, Stored values);
  bool empty() const { return absent || stored.size() == 0; }
};

// What autograd produced for one block of a gradient, before any accumulation or reduction.
struct Contribution {
  Entry entry;  // always with a sketch; its statistics are over all the terms
  int microbatch = 0;
  Index terms = 1;  // that the sketch is the sum of
  Index added = 0;  // additions that the run makes, by design, in the entry's own dtype
};

struct PrecisionOverride {
  std::string pattern;
  std::optional<DType> compute, reduce, master;
  bool operator==(const PrecisionOverride&) const = default;
};

// What the run is meant to use.
struct Precision {
  std::optional<DType> compute, reduce, master, floor, accumulate;
  bool tf32 = false, float8 = false;
  std::vector<PrecisionOverride> overrides;
  bool operator==(const Precision&) const = default;
};

struct Clip {
  Strings keys;  // patterns; empty for every gradient
  double norm_type = 2, max_norm = 0;
  std::string norm_key = "grad_norm";
};

// The experts that one router took over from the other run, where its own scores would have chosen others.
struct Flips {
  std::string module;
  Index tokens = 0, count = 0;
  // The widest gap between the scores of an expert that it would have chosen and one that it took, in typical logits.
  double gap = 0;
  int own = 0, taken = 0;  // those two experts
};

// An operation of the user's that changed gradients in place, or clipped them.
struct Change {
  std::string op, at;  // such as "div_" or "clip", and the file and line
  Strings keys;
};

// One of the other run's microbatches, which a reference computed by itself.
struct Microbatch {
  int data_rank = 0, microbatch = 0;
  double weight = 1;  // that one device gives its gradient, as the other run's backward pass produced that
  double terms = 0;   // of its loss; 0 if not known
};

// A reason, with a code for programs and a sentence for people.
struct Remark {
  std::string code, text;
};

// What the recorder found amiss beside the tensors. With a cause it is a fault, and without one a warning.
struct Audit {
  std::string code, text;
  std::string cause;
  Index step = 0;
  std::string at, help;
  Strings keys;
};

// The `recorded_by` of a run that `check` or `record` started.
inline constexpr std::string_view kLauncher = "launcher";

struct Record {
  Index step = 0;
  int rank = 0;
  Mesh mesh;
  Place place;
  Precision precision;
  std::vector<Clip> clips;
  std::optional<std::string> run, aborted;
  bool skipped = false;
  Strings copied;  // kinds of key that were taken from the other capture, and so prove nothing
  Json optimizers;
  std::vector<Entry> entries;
  std::optional<std::vector<Collective>> collectives;
  std::string source;  // the file, for messages

  std::optional<Index> previous_step;  // that was recorded, where the steps between were left out on purpose
  std::optional<Index> last_step;      // that the run was asked to record
  bool ended_early = false;            // the loop ended by itself, without an error, before `last_step`
  std::string device;                  // the type of device that holds the gradients; empty if not known
  Strings warnings;
  std::map<std::string, std::string> left_out;  // the reason, by key or pattern
  std::optional<std::vector<Contribution>> contributions;
  bool found_loss = false;  // the loss is what the backward passes began with, before any scaling of the gradients
  std::vector<Flips> routing;
  bool trace_began_late = false;  // the step may have sent or received before its trace began
  std::optional<double> loss_scale;
  std::optional<DType> weights_in_use;  // the dtype in which the forward pass gets most weights
  Strings params_not_stepped;           // their optimizer did not take this step, as another did
  double loss_size = 0;                 // that the loss would have if none of its terms cancelled; 0 if not known
  std::vector<double> term_weights;     // that the differentiated loss gives each term, by microbatch
  std::vector<Change> changes;
  std::map<std::string, std::string> classes;  // by module
  std::map<std::string, std::string> lines;    // the user's, by what they do, such as "bypass" or "norm"
  std::vector<Audit> audits;
  bool inferred_layout = false;  // no framework and no user has said where its shards lie

  std::string recorded_by;
  std::optional<std::string> made_for;  // the `run` of the job that `check` made this reference for
  Strings pins;                         // what this run was given from the other, such as "weights"
  std::vector<Remark> caveats;          // why it may differ from the other though both are right
  std::optional<Remark> unrecorded;     // why the run left no capture but this header

  // Of a reference.
  std::vector<Microbatch> microbatches;  // empty if it joined them
  bool same_bits = false;                // its passes round as the other run's do, unless that is at fault
  bool wide_loss = false;  // from the other run's outputs, its loss would be that run's, to fp32's precision
  std::map<std::string, double> noise;  // by key: the relative error that disturbing its roundings gave
  Strings of_one_rank;                  // keys that its loop computed from the rows of the first data rank alone
  Strings own;                          // the pins that the user has left out
  Strings unpinned;                     // how its own weights and data differed from those that it was given

  // Of a run that may be compared with another command's.
  std::map<std::string, std::string> setup;    // such as dtypes, the optimizer's settings and versions, by name
  Strings kernels;                             // the model's operators
  std::string graph;                           // a digest of those, of the device and of the versions
  std::map<std::string, double> logged;        // the numbers that the loop took from tensors, by line
  bool repeats = false;                        // a pass that it made again gave the same bits
  std::map<std::string, double> repeat_noise;  // as `noise`, but of other weights, so that it only widens a bound

  // Of the two runs of a resume.
  std::optional<std::string> resumes;             // the `run` whose checkpoint this one went on from
  bool after_save = false;                        // this rank saved a checkpoint since the last update
  std::map<std::string, std::string> generators;  // a digest of each one's state at the first forward pass
  Strings drawn_from;                             // those that the step used
  Strings schedulers;                             // the state of each, in words
};

std::string file_name(Index step, int rank);

// Throws InputError for anything that the format forbids.
Record read_record(const Safetensors& file, const std::string& source);

Safetensors to_safetensors(const Record& record);

}  // namespace gradparity::capture
