// Decides what a step's balance shows: which accounts count, and the cause of those that are out of order.
#pragma once

#include "harness/diagnose/decision/coverage.h"
#include "harness/diagnose/evidence/balance.h"

namespace gradparity::diagnose::decision {

// The root cause first; none if all gradients are the sums of their contributions. `previous` may be null.
std::vector<Finding> find_imbalance(const Step& step, const Step* previous, const Balance& balance);

// The findings of the ledger, where the balance confirms an uncertain one.
std::optional<Finding> second_reduction(const Step& step, const Balance& balance);

// The one common factor that is wrong in any run: a loss scale that was never undone.
std::optional<Finding> loss_scale_left(const Step& step, const Balance& balance);

// The candidate's balance, without the accounts whose imbalance the reference shows too.
Balance balance_beside_reference(const Evidence& evidence);

// The balance is far sharper than a comparison, and tells apart what that cannot. So it speaks where the comparison
// found nothing up to the gradients, or found less. A comparison's name for a cause otherwise stands.
std::vector<Finding> with_imbalance(std::vector<Finding> compared, const Evidence& evidence, const Balance& balance);

}  // namespace gradparity::diagnose::decision
