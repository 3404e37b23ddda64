// The parts of rules that need no reference.
#pragma once

#include "harness/diagnose/rules/rule.h"

namespace gradparity::diagnose::rules {

Answer mismatch_in_ledger(const Step& step);
Answer twice_in_ledger(const Step& step, bool gradients_differ);

// The factors that a second sum of replicas can make, if it spans this axis.
std::vector<double> second_sums(const Step& step, const std::string& axis);

// Data ranks whose inputs are equal.
Answer same_rows(const Step& step, const Overrides& overrides);

// Weights that have a gradient and stayed as they were. `next` may be null; its weights stand in for updated ones.
Answer unmoved_weights(const Step& step, const Step* next, const Overrides& overrides);

// Ranks that clipped by different coefficients, where no threshold is declared.
Answer unequal_coefficients(const Step& step, const evidence::Comparisons& clipped);

// `suspects` are clipped gradients that differ.
Answer wrong_norm_or_coefficient(const Step& step, const std::vector<NormAudit>& norms, const Selection& suspects);

// An infinity that `expected` has too does not count.
Answer first_non_finite(const std::string& key, const Tensor& tensor, const Values* expected);

// The ranks multiplied their losses by different scales.
Answer unequal_loss_scales(const Step& step);

}  // namespace gradparity::diagnose::rules
