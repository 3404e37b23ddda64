// The parts that several rules share.
#pragma once

#include "harness/diagnose/rules/rule.h"

namespace gradparity::diagnose::rules {

// From the trace of collectives.
Answer mismatch_in_trace(const Step& step);
Answer twice_in_trace(const Step& step, bool gradients_differ);

// The factors that a second sum of replicas can make, if it spans this axis.
std::vector<double> second_sums(const Step& step, const std::string& axis);

// `suspects` are clipped gradients that differ.
Answer wrong_norm_or_coefficient(const Step& step, const std::vector<NormAudit>& norms, const Selection& suspects);

// An infinity that `expected` has too does not count.
Answer first_non_finite(const std::string& key, const Tensor& tensor, const Values* expected);

}  // namespace gradparity::diagnose::rules
