// The smallest errors that a step's checks would have stopped. An error is stopped for certain once it passes the bound
// by the error that is there already, whichever way it points.
#pragma once

#include "harness/diagnose/decision/coverage.h"
#include "harness/diagnose/evidence/balance.h"

namespace gradparity::diagnose::decision {

// Relative errors over all the gradients together, leaving out those that the user bounds.
struct OverallPower {
  double power = 0;
  double error = 0;  // from the reference

  // A check whose own bounds are too wide still stops any error above this.
  static constexpr double kAlwaysCaught = margin::kWidestUseful / 2;
  bool is_too_wide() const { return power > margin::kWidestUseful; }
};
OverallPower overall_power_of(const Evidence& evidence, const Coverage& coverage);

// Nothing if no gradient was compared that is larger than its rounding error.
std::optional<Power> power_of(const Evidence& evidence, const Coverage& coverage);

// The same for the balance alone, where all of these checks are in order.
std::optional<Power> power_of(const SumChecks& checks);

// The same for a clip's norm.
double power_of(const evidence::ClipAudit& audit);

}  // namespace gradparity::diagnose::decision
