// How coarsely a run rounds, from the precision that it declares.
#pragma once

#include "harness/capture/step.h"

namespace gradparity::noise {

// Unit roundoffs.
struct Rounding {
  double compute = 0;  // of the coarsest arithmetic in the forward and backward passes
  double sum = 0;      // what summing gradients over ranks and microbatches, and storing them, adds
  bool flips = false;  // float8: a rounding that goes the other way spreads, and the reference may have had none

  bool narrow() const { return compute > unit_roundoff(DType::fp32); }
};

// The gradients' dtype stands in for whatever the run leaves undeclared.
DType compute_dtype(const capture::Step& step);
Rounding rounding_of(const capture::Step& step);

Rounding coarser(const Rounding& a, const Rounding& b);

}  // namespace gradparity::noise
