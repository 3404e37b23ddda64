// What a tensor's low bits tell of the types that its values went through.
#pragma once

#include <vector>

#include "harness/capture/field.h"

namespace gradparity::compare {

// Up to some thousand values from windows spread over the tensor, the same however it was cut.
struct Sample {
  std::vector<double> values;  // the finite, non-zero ones, since zeros fit every type
  Index read = 0;
};

// With `as_stored`, the entries' scales are not applied.
Sample sample(const capture::Field& field, bool as_stored);

// A quick look at the first few stored values: false if the type cannot hold one of them.
bool starts_exact(const capture::Field& field, DType type);

// How many of the values, times `factor`, the type holds exactly. With a factor, a few roundings of `stored` are
// allowed.
Index count_exact(const std::vector<double>& values, DType type, double factor = 1, DType stored = DType::fp64);

// fp16 has only multiples of 2^-24 below 2^-14.
struct GridCount {
  Index small = 0;    // values small enough for `wide` to hold at least two bits below the grid
  Index on_grid = 0;  // those of them that lie on it
};
GridCount count_on_fp16_grid(const std::vector<double>& values, DType wide);

}  // namespace gradparity::compare
