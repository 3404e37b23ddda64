// Each gradient beside the sum of its contributions. Both come from the same backward passes, so only the rounding of
// the sum lies between them, and no reference is needed. docs/check.md explains it.
#pragma once

#include "harness/diagnose/evidence/comparison.h"
#include "harness/diagnose/evidence/terms.h"

namespace gradparity::diagnose::evidence {

// One copy of a gradient is `factor` times the sum, and `residual` away from that.
struct Proportion {
  std::size_t copy = 0;
  double factor = 0, residual = 0;
};

struct SumCheck {
  std::string key;           // the gradient's
  TensorPtr gradient;        // null if part of it is absent
  std::vector<int> lacking;  // the ranks that say that they have none
  Terms terms;
  Buckets sum{};
  double size = 0;                 // of the sum
  std::vector<Proportion> copies;  // the distinct ones
  noise::SumObservation seen;

  // The rounding to allow for, before the common factor.
  double limit = 0;

  // L2 lengths with the common factor. `worst` is a place in `copies`.
  double length = 0, distance = 0, allowed = 0;
  std::size_t worst = 0;
  bool ok = true;

  Index elements() const { return seen.elements; }
  double distance_of(const Proportion& copy, double factor) const {  // from this times the sum
    return std::hypot(copy.residual, (copy.factor - factor) * size);
  }
  double distance_at(double factor) const;  // of the furthest copy
  bool is_proportional(const Proportion& copy) const;
  // Whether the worst copy holds something that no factor on the sum explains.
  bool holds_more() const { return !copies.empty() && !is_proportional(copies[worst]); }

  // Terms that cancel leave a gradient that is no larger than their rounding.
  bool negligible() const { return length <= allowed; }
  double relative(double value) const { return value == 0 ? 0 : value / std::max(length, allowed); }
};

using SumChecks = std::vector<const SumCheck*>;

// Why a gradient that is out of balance is left out.
inline constexpr const char* kMayBeCarriedOver =
    "it may include the gradients of a step that its optimizer did not take";

struct Balance {
  std::vector<SumCheck> checks;
  double factor = 1;                        // common to the gradients
  double doubt = 0;                         // of that, relatively, if it was fitted
  double usual = 1;                         // what it would be if they were combined as the run's losses are
  std::string unchecked;                    // why there are no checks
  std::map<std::string, Strings> left_out;  // gradients without a check, by reason

  SumChecks failing() const;
};

Balance balance_of(const Step& step, const Overrides& overrides);

// The reference's can excuse the candidate's, and bound the rounding of a sum of the same terms. It is empty where
// neither is needed.
struct Balances {
  Balance candidate, reference;
};

Balances balances_of(const Step& reference, const Step& candidate, const Overrides& overrides);

// "balance/w" for "grad/w": the key of a check in reports, and for --bound and --ignore.
std::string balance_key(const std::string& gradient);

Moments moments_of(const Buckets& a, const Buckets& b);

// How `values` are in proportion to `sum`.
Proportion proportion_of(const Buckets& values, const Buckets& sum);

// The factor that most gradients were given after the backward pass; 1 if the balance shows none.
double late_factor(const Balance& balance);

struct LateFactor {
  double value = 1, doubt = 0;
};

// Where the recorder found the loss, the step with that and the modules' gradients at the scale that the balance shows.
// A fit is as rough as the gradients' dtype, so one that is nearly a whole multiple or part of `first` is taken to be
// just that. The first call sets `first`.
std::shared_ptr<const capture::Step> at_final_scale(const std::shared_ptr<const capture::Step>& step,
                                                    std::optional<LateFactor>& first);

}  // namespace gradparity::diagnose::evidence
