// Reasons why a step allows no verdict.
#pragma once

#include "harness/capture/step.h"
#include "harness/diagnose/decision/coverage.h"
#include "harness/diagnose/stage.h"

namespace gradparity::diagnose::decision {

// The step cannot be compared at all.
Doubt missing_data(const Step& reference, const Step& candidate);

// The weights have come apart after a step that one run's loss scaler skipped.
Doubt drift_after_skips(const Evidence& evidence);

// A difference in this step would say nothing of the candidate.
Doubt reference_is_invalid(const Evidence& evidence, const Coverage& coverage);

// The only finding is one that rounding has been seen to make.
Doubt may_be_rounding(const Evidence& evidence, const Coverage& coverage, const std::vector<Finding>& findings);

// The truth or the repeat is of other weights, data or code, and would pass anything.
Doubt baseline_mismatch(const Evidence& evidence, const Coverage& coverage);

// No rule found anything, but a pass would claim more than was seen. `first` says that no earlier step has shown that
// the gradients match.
Doubt why_no_pass(const Evidence& evidence, const Coverage& coverage, bool first);

// Throws InputError if the repeat is the candidate, or a copy of it.
void check_repeat(const Evidence& evidence);

// Under a wrong role, a correct run would look broken.
Doubt misread_axis(const capture::Step& step);

}  // namespace gradparity::diagnose::decision
