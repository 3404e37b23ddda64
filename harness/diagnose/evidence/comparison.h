// One tensor of the candidate beside the reference's: the measurements, and whether rounding explains them.
#pragma once

#include <vector>

#include "harness/compare/tensor.h"
#include "harness/diagnose/overrides.h"
#include "harness/diagnose/stage.h"
#include "harness/noise/margins.h"
#include "harness/noise/model.h"

namespace gradparity::diagnose::evidence {

using capture::Step;
using compare::Moments;
using compare::Tensor;
using compare::TensorPtr;
using compare::Values;
using compare::whole_tensor;
using noise::NoiseModel;
namespace margin = noise::margin;

// The elements that one rank holds, in its own replica.
struct RankPart {
  int rank = 0;
  Moments direct;  // against the reference
  noise::Observation observed;
  double distance = 0, expected = 0, allowed = 0;
  bool ok = true;
  bool estimated = false;  // from sketches that were cut otherwise, so it has no bound of its own
};

struct Comparison {
  std::string key;
  TensorPtr tensor;  // the candidate's
  Values reference;
  std::optional<Values> truth, repeat;

  // L2 norms and distances. The baseline is the truth where there is one.
  Moments direct;    // the candidate's first copy against the reference
  Moments to_truth;  // the reference against the truth; empty without one
  noise::Observation observed;
  double distance = 0;  // of the worst copy from the baseline
  double peak = 0;      // its largest difference, relative to the baseline's largest element
  double spread = 0;    // of the furthest copy from the first
  std::size_t worst = 0;
  std::vector<RankPart> parts;  // only where ranks compute them

  double sampled = 1;   // the share of the elements that those lengths are taken over
  double expected = 0;  // by the noise model, where it has a figure
  double allowed = 0, allowed_spread = 0;
  double most_left = margin::kExplained;  // of the distance, by an explanation
  bool rounds_to_factor = false;  // rounding itself can put this tensor off by a factor, so a factor proves nothing
  bool overridden = false;
  bool ok = true;

  Kind kind() const { return capture::kind(key); }
  const Values& baseline() const { return truth ? *truth : reference; }
  Values candidate() const { return tensor->copy(worst); }

  // Errors are relative to the tensor's norm, or to the allowance where the tensor is no more than rounding residue.
  bool negligible() const { return observed.size <= allowed && !overridden; }
  double relative(double length) const { return length == 0 ? 0 : length / (negligible() ? allowed : observed.size); }
  double error() const { return relative(distance); }
  double bound() const { return relative(allowed); }
  // The error that what is computed from this tensor may assume: its own, but never more than is to be expected.
  double carried() const { return std::fmin(distance, allowed / margin::kUpdate); }
  bool replicas_agree() const { return spread <= allowed_spread; }
  std::vector<int> failing_ranks() const;

  // Whether `hypothesis` accounts for the difference: every copy is near it, and far nearer than to the baseline.
  // `growth` is the factor by which it magnifies rounding errors.
  bool explained_by(const Values& hypothesis, double growth) const;
};

using Comparisons = std::vector<Comparison>;
using Selection = std::vector<const Comparison*>;

// The key in both steps, unmeasured; nothing unless the reference has all of it, and the candidate the same shape.
std::optional<Comparison> pair_up(const Step& reference, const Step& candidate, const std::string& key);
Comparisons pair_up_all(const Step& reference, const Step& candidate, const Strings& keys);

// The key's first copy, if `step` has all of it in that shape.
std::optional<Values> whole_values(const Step* step, const std::string& key, const Shape& shape);

// The unit roundoff of the coarser of the dtypes in which the two steps store the key.
double stored_roundoff(const Step& a, const Step& b, const std::string& key);

// Fills in the measurements, in one pass over the data where replicas are identical.
void measure(Comparison& tensor);
void measure_all(Comparisons& stage);

// Sets the allowances, or the user's bound in their place, and `ok`.
void allow(Comparison& tensor, double length, double between_replicas, const Overrides& overrides);

// Holds a part to its allowance, unless the tensor is the user's to bound, or only residue.
void allow_part(Comparison& tensor, RankPart& part, double length);

noise::Typical typical_of(const Comparisons& stage);

// Bounds computed tensors, and each rank's part of them, by the noise of the whole stage.
void bound_by_noise(Comparisons& stage, const NoiseModel& model, const Overrides& overrides);

Selection all_of(const Comparisons& stage);
Selection failing(const Selection& stage);
inline Selection failing(const Comparisons& stage) { return failing(all_of(stage)); }
Strings keys_of(const Selection& tensors);

// The axes along which replicas are further apart than `allowed`, the furthest first.
AxisNames disagreeing_axes(const Tensor& tensor, const Step& step, double allowed);

// The error of what each rank holds; NaN for a rank that holds nothing.
std::vector<double> errors_by_rank(const Tensor& tensor, const Values& baseline, int ranks);

// Factors fitted over many tensors. Rounding errors point every way and cancel in a fit, so a factor shows far below
// each tensor's bound.
struct Scale {
  double factor = 1, bound = 0;  // no bound where nothing was fitted
  bool ok = true;
  bool in_doubt = false;  // past the bound, but the tensors are noisy enough to explain it, or a truth shows the like
};

struct Scales {
  Scale common;
  std::map<int, Scale> by_rank;  // of all that the rank holds
};

// `terms` is the number of terms in the loss, and `slack` a factor's error that has another source.
Scales fit_scales(const Comparisons& stage, const NoiseModel& model, std::optional<double> terms, double slack = 0);

}  // namespace gradparity::diagnose::evidence
