// The dtypes that a run is meant to use.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "harness/core/dtype.h"
#include "harness/core/fields.h"

namespace gradparity::scenario {

// `compute` and `reduce` hold for everything inside the modules that the pattern fits; `output` for those alone.
struct Override {
  std::string module;
  std::optional<DType> compute, reduce, output;
  bool operator==(const Override&) const = default;
};

// What holds for one module or parameter.
struct Policy {
  DType compute = DType::fp32, reduce = DType::fp32;
  std::optional<DType> output;
};

struct Precision {
  std::string name = "fp32";
  DType master = DType::fp32;      // weights and optimizer state
  DType compute = DType::fp32;     // weights as the forward and backward passes use them
  DType reduce = DType::fp32;      // gradients on the wire
  DType accumulate = DType::fp32;  // the sum over microbatches
  std::optional<DType> output;     // what the model's blocks return
  std::optional<DType> autocast;   // matrix products; norms then return fp32
  double loss_scale = 0;           // the scaler's first value, halved at each overflow; 0 for none
  std::vector<Override> overrides;

  // What "fp64", "fp32", "bf16" and "fp16" stand for. `of(DType::fp64)` is the truth's.
  static Precision of(DType compute);

  // Reads such a name, or an object. Throws InputError.
  static Precision parse(const Value& value);

  // For a module's or parameter's name. A later override wins. `block` says that it is one of the model's blocks.
  Policy policy(std::string_view name, bool block = false) const;

  Json to_json() const;
  bool operator==(const Precision&) const = default;
};

}  // namespace gradparity::scenario
