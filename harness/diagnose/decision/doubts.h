// Reasons why a step allows no verdict. Each function gives the reason, or an empty string.
#pragma once

#include "harness/diagnose/decision/coverage.h"
#include "harness/diagnose/judgement.h"

namespace gradparity::diagnose::decision {

// The step cannot be compared at all.
std::string unusable(const Step& reference, const Step& candidate);

// A difference in this step would say nothing of the candidate.
std::string unsound(const Evidence& evidence, const Coverage& coverage);

// The only finding is one that rounding has been seen to make.
std::string near_miss(const Evidence& evidence, const Coverage& coverage, const std::vector<Finding>& findings);

// The truth or the repeat is of other weights, data or code, and would pass anything.
std::string distrust(const Evidence& evidence, const Coverage& coverage);

// No rule found anything, but a pass would claim more than was seen. `first` says that no earlier step has shown that
// the gradients match.
std::string unconvincing(const Evidence& evidence, const Coverage& coverage, bool first);

// Throws InputError if the repeat is the candidate, or a copy of it.
void check_repeat(const Evidence& evidence);

}  // namespace gradparity::diagnose::decision
