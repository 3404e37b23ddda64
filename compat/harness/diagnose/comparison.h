// One tensor of the candidate beside the reference's: the measurements, and whether rounding explains them.
#pragma once

#include <vector>

#include "harness/capture/view.h"
#include "harness/compare/bounds.h"
#include "harness/compare/measure.h"
#include "harness/diagnose/overrides.h"

namespace gradparity::diagnose {

using capture::Field;
using capture::Step;
using capture::TensorView;

struct Comparison {
  std::string key;
  TensorView view;  // the candidate's
  Field reference;
  std::optional<Field> truth, repeat;

  // L2 norms and distances. The baseline is the truth where there is one.
  compare::Moments direct;  // the candidate's first copy against the reference
  compare::Observation observed;
  double distance = 0;  // of the worst copy from the baseline
  double peak = 0;      // its largest difference, relative to the baseline's largest element
  double spread = 0;    // of the furthest copy from the first
  std::size_t worst = 0;

  double allowed = 0;
  double allowed_spread = 0;
  bool overridden = false;
  bool ok = true;
  std::shared_ptr<const void> measured;  // whatever else was measured of it

  const Field& baseline() const { return truth ? *truth : reference; }
  Field candidate() const { return view.copy(worst); }

  // Errors are relative to the tensor's norm, or to the allowance where the tensor is no more than rounding residue.
  bool negligible() const { return observed.size <= allowed && !overridden; }
  double relative(double length) const;
  double error() const { return relative(distance); }
  double bound() const { return relative(allowed); }
  bool replicas_agree() const { return spread <= allowed_spread; }

  // Fills in the measurements, in one pass over the data where replicas are identical.
  void measure();

  // Sets the allowances, or the user's bound in their place, and `ok`.
  void allow(double length, double between_replicas, const Overrides& overrides);

  // Whether `hypothesis` accounts for the difference: every copy is near it, and far nearer than to the baseline.
  // `growth` is the factor by which it magnifies rounding errors.
  bool explained_by(const Field& hypothesis, double growth) const;
};

// Whether an infinity in this key can be a mask, and so no fault. In a gradient or a loss it is one.
bool may_be_masked(const std::string& key);

using Comparisons = std::vector<Comparison>;
using Suspects = std::vector<const Comparison*>;

Suspects failing(const Comparisons& stage);
Strings keys_of(const Suspects& suspects);
const Comparison* find(const Comparisons& stage, const std::string& key);

// Measures a stage's tensors on all cores.
void measure_all(Comparisons& stage);

// Bounds computed tensors by the noise of the whole stage, and returns what was found of that.
compare::Climate bound_by_noise(Comparisons& stage, compare::Climate climate, const Overrides& overrides);

// The largest distance of a copy from the first, or from its peer along one axis.
double spread_of(const TensorView& view);
double spread_along(const TensorView& view, const std::string& axis);

// The axes along which replicas are further apart than `allowed`, the furthest first.
AxisNames disagreeing_axes(const TensorView& view, const Step& step, double allowed);

// The error of what each rank holds; NaN for a rank that holds nothing.
std::vector<double> errors_by_rank(const TensorView& view, const Field& baseline, int ranks);

// The key as `step` has it, if all of it is there in that shape. Of replicas, the first.
std::optional<Field> whole_field(const Step* step, const std::string& key, const Shape& shape);

// The key in both steps, unmeasured; nothing unless the reference has all of it, and the candidate the same shape.
std::optional<Comparison> pair_up(const Step& reference, const Step& candidate, const std::string& key);

double median(std::vector<double> values);  // 0 of none

// The larger of two errors, where NaN is the largest of all.
inline double worse(double a, double b) { return std::isnan(a) || a > b ? a : b; }

}  // namespace gradparity::diagnose
