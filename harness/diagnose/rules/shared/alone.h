// The parts of rules that need no reference.
#pragma once

#include "harness/diagnose/rules/rule.h"

namespace gradparity::diagnose::rules {

Answer mismatch_in_ledger(const Step& step);
Answer twice_in_ledger(const Step& step, bool gradients_differ);

// `suspects` are clipped gradients that differ.
Answer wrong_norm_or_coefficient(const Step& step, const std::vector<NormAudit>& norms, const Selection& suspects);

// An infinity that `expected` has too does not count.
Answer first_non_finite(const std::string& key, const Tensor& tensor, const Values* expected);

}  // namespace gradparity::diagnose::rules
