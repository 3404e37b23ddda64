// How far rounding alone can take a tensor. The figures are those of the noise model in docs/tolerances.md.
#pragma once

#include <optional>

#include "harness/capture/step.h"

namespace gradparity::compare {

// Unit roundoffs of a run.
struct Rounding {
  double compute = 0;  // of the coarsest arithmetic in the forward and backward passes
  double sum = 0;      // what summing gradients over ranks and microbatches, and storing them, adds

  bool flips = false;  // float8: a rounding that goes the other way spreads, and the reference may have had none

  bool narrow() const { return compute > unit_roundoff(DType::fp32); }
};

// What a run declares, with the gradients' dtype for what it leaves out.
DType compute_dtype(const capture::Step& step);
Rounding rounding_of(const capture::Step& step);
Rounding coarser(const Rounding& a, const Rounding& b);

// The relative error that a correct run stays under where nothing is measured. `tensors` stands in for the depth.
double dtype_bound(double roundoff, std::size_t tensors);

// What holds for all tensors of a stage.
struct Climate {
  Rounding rounding;
  std::size_t tensors = 0;
  double magnitude = 0;       // the median tensor's root mean square
  double typical_noise = 0;   // the median relative distance of the reference from the truth
  double typical_repeat = 0;  // likewise, of the repeat from the reference
  double drift = 0;           // the relative error that weights which drifted apart explain
};

// L2 norms and distances of one tensor.
struct Observation {
  Index elements = 0;
  double size = 0;
  std::optional<double> noise;  // the reference from a finer truth
  double repeat = 0;            // the repeat from the reference
};

// The L2 distance from the baseline that rounding explains.
double allowance(const Observation& tensor, const Climate& climate);

// An element may be this many times the tensor's relative bound off, relative to the largest element.
constexpr double kPeakFactor = 4;

// How far from 1 a factor fitted over all gradients may be, given their relative error after the fit and,
// where known, the number of terms in the loss.
double scale_bound(const Rounding& rounding, double residual, std::optional<double> terms);

// The relative error of a loss, given the reference's own where a truth measured it.
double loss_bound(const Rounding& rounding, std::optional<double> noise);

// The relative error of a norm that was summed in `type`, where the largest tensor has that many elements.
double norm_bound(DType type, Index largest);

}  // namespace gradparity::compare
