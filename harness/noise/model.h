// The rounding error to expect in each statistic, and the limit beyond which an error is no rounding.
//
// The model knows the declared precision, and what was measured of the reference, its truth and its repeat. It is never
// shown the error that it bounds. docs/tolerances.md explains it; margins.h has the numbers that it does not derive.
#pragma once

#include <optional>
#include <vector>

#include "harness/capture/step.h"

namespace gradparity::noise {

// The number of standard deviations that a normal variable exceeds with this probability, which is below a half.
double normal_quantile(double tail);

// The root mean square of `count` standard normal variables, at the quantile that lies `z` deviations out.
double root_mean_square_quantile(double count, double z);

double median(std::vector<double> values);  // 0 of none

// Unit roundoffs.
struct Rounding {
  double compute = 0;      // of the coarsest arithmetic in the forward and backward passes
  double sum = 0;          // what summing gradients over ranks and microbatches, and storing them, adds
  bool flips = false;      // float8: a rounding that goes the other way spreads, and the reference may have had none
  bool same_bits = false;  // the two runs' passes round alike, so only what follows them can set the runs apart

  bool narrow() const { return compute > unit_roundoff(DType::fp32); }

  // What may differ between the two runs.
  Rounding between_runs() const;
};

// The gradients' dtype stands in for whatever the run leaves undeclared.
DType compute_dtype(const capture::Step& step);
Rounding rounding_of(const capture::Step& step);

Rounding coarser(const Rounding& a, const Rounding& b);

// The chance that one test, over all the tensors or ranks of one stage and step, fails a correct run.
constexpr double kFalseAlarmRate = 1e-5;

// L2 norms and distances, of a tensor or of one rank's part of it.
struct Observation {
  Index elements = 0;
  double size = 0;
  std::optional<double> noise;  // the reference from a finer truth
  double repeat = 0;            // the repeat from the reference
  bool sketched = false;        // all three are estimates
  double summing = 0;           // the most that two sums of the same contributions may differ by
};

// What holds for all tensors of a stage.
struct Typical {
  std::size_t tensors = 0;
  double magnitude = 0;  // the median tensor's root mean square
  double noise = 0;      // the median relative distance of the reference from the truth
  double repeat = 0;     // likewise, of the repeat from the reference
};

Typical typical_of(const std::vector<Observation>& stage);

struct Estimate {
  double expected = 0, limit = 0;
};

// How far a computed norm may lie from the exact one, relative to that.
struct NormLimits {
  double below = 0, above = 0;
};

// What is known of a weight's update, over the elements that are judged. All are L2 lengths.
struct UpdateObservation {
  double elements = 0, size = 0, weights = 0;
  double predicted = 0;  // the error that the candidate's gradient passes on, if the update follows in proportion
  std::optional<double> noise;  // the reference's update from the truth's
  double predicted_noise = 0;   // the same prediction, for that
  double master = 0;            // the roundoff of the weights
  double flip = 0;         // the error of one element that an earlier step's error turns round; 0 in the first step
  bool same_bits = false;  // the same kernel got the same gradients in both runs
  double moved = 0, moved_weights = 0;  // the elements whose new values differ, and the length of those
};

// What is known of the sum that makes one gradient. Lengths are L2 norms, before the common factor.
struct SumObservation {
  Index elements = 0;
  double partial = 0;  // the largest length that a partial sum may have
  double peak = 0;     // and the largest element
  double microbatches = 1, ranks = 1, added = 0;
  double axes = 0;                                           // over which it is reduced, one after another
  bool cast = true, divided = true;                          // whether that rounds the terms, in the reduction's type
  double reductions = 1;                                     // of the sum so far, as when DDP runs without no_sync
  double accumulate = 0, reduce = 0, gradient = 0, own = 0;  // roundoffs; `own` is that of the `added` additions
  double resolution = 0;                                     // of the sketches
  double grid = 0;  // the spacing of the smallest values that the narrowest type holds
};

// How far one run's weights are from another's.
struct Drift {
  double apart = 0, size = 0, furthest = 0;

  void add(double distance, double length, bool is_matrix);
  double effect() const;  // the relative error of gradients that this explains
};

class NoiseModel {
 public:
  // `drift` is the relative error that weights which drifted apart in earlier steps explain.
  explicit NoiseModel(Rounding rounding, double drift = 0, Typical typical = {});
  NoiseModel() : NoiseModel(Rounding{}) {}
  NoiseModel with(const Typical& typical) const { return NoiseModel(declared_, drift_, typical); }

  const Rounding& rounding() const { return declared_; }
  double drift() const { return drift_; }
  const Typical& typical() const { return typical_; }

  // Computed tensors: L2 distances from the truth, or else from the reference.

  Estimate tensor(const Observation& seen) const;

  // One of the `count` parts that the ranks hold of a stage's tensors.
  Estimate part(const Observation& seen, const Observation& whole, std::size_t count) const;

  // From the reference, by the dtype alone: with no allowance for a truth, a repeat, drift or cancellation.
  double strict(Index elements, double size, bool sketched = false) const;

  // The relative error of a large tensor where nothing is measured. `tensors` stands in for the depth.
  static Estimate assumed(double roundoff, std::size_t tensors = 0);
  Estimate assumed() const { return assumed(rounding_.compute, typical_.tensors); }

  // The furthest that a truth or repeat of the same run can be, relatively.
  double most_credible(Index step) const;

  // Fitted factors: distances from 1. `error` is the gradients' relative error, and `terms` the loss's number of them.

  double common_factor(double error, std::optional<double> terms) const;
  double rank_factor(double error, std::optional<double> terms, std::size_t ranks) const;

  bool has_few_terms(std::optional<double> terms) const;
  // The furthest that rounding can take one number, from one sample of its error.
  static double from_one_sample(double error);

  // Whether a gradient may be one that cancels exactly, as the queries' does where there is one key. What a few terms
  // leave of it is a small whole number of roundings times one vector, so two runs differ by a clean factor, such as 0.
  bool may_be_residue(double size, Index elements, std::optional<double> terms) const;

  // A bias before a normalisation cancels to zero, and keeps the rounding of terms that are as large as its weight's,
  // whose elements have this `magnitude`. The median tensor may be far smaller than that. 0 if it has not cancelled.
  double left_by_cancelling(const Observation& seen, double magnitude) const;

  // How far ill-conditioning or very few terms could take a factor, given the error that is left after the fit. This
  // passes nothing: it only keeps such a factor from being called a fault.
  double conceivable_factor(double residual, double expected, std::optional<double> terms) const;

  // The gap between two of a router's scores, in typical logits, that rounding may turn round.
  double tie() const;

  // Scalars. `stored` is the roundoff of their dtype.

  double loss(const Observation& seen, double stored) const;

  // A norm that was summed in `type`. `elements` is the size of its tensors, weighted by their squares, and `shortfall`
  // the relative loss of summing those one after another.
  static NormLimits norm(DType type, double elements = 0, double shortfall = 0);

  // The largest amount by which such a sum of squares, which ends at `total`, falls short, given samples of the values.
  static double most_lost_squares(const std::vector<double>& samples, Index elements, double total);

  // Sketches.

  // The factor by which a sketch may misjudge the ratio of two lengths.
  static double sketch_blur();

  // The share of an error that a sketch may show along the gradients.
  static double sketch_leak();

  // The distance of a gradient from the sum of its contributions, among `tensors` such.
  static Estimate balance(const SumObservation& seen, std::size_t tensors);

  // Weights and optimizer state.

  static double update(const UpdateObservation& seen);
  static double unmasked_update(double gradient_error);  // relative, where every element counts
  static double part_of_update(UpdateObservation seen, const UpdateObservation& whole, std::size_t count);

  // Relative errors of values that were copied between these dtypes, and of statistics that later steps computed.
  static double copied(DType a, DType b);
  double statistic() const;

  // The share of a step's update by which two correct runs may come apart.
  double unseen_update() const;

  // The drift by this step, where a capture has no weights to show it.
  double assumed_drift(Index step, bool measured) const;

 private:
  double from_sample(double own, double typical, const Observation& seen) const;
  double certain(double size) const;

  Rounding declared_, rounding_;  // the second is that between the runs
  double drift_;
  Typical typical_;
  double deviations_;  // how far out the false-alarm rate lies, when the stage's tensors share it
};

}  // namespace gradparity::noise
