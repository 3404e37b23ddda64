// The ranks' losses and token counts, combined and compared.
#pragma once

#include "harness/diagnose/evidence/comparison.h"

namespace gradparity::diagnose::evidence {

// The reading of the losses as means over each rank's, or microbatch's, own tokens.
struct Reweighting {
  double loss = 0;  // weighted by tokens
  double skew = 0;  // the root mean square by which equal weights miss the right ones, and so the gradients' error
  bool microbatches = false;
  double plain = 0;  // with equal weights
};

struct LossEvidence {
  std::optional<Comparison> loss;
  std::optional<double> combined, expected;
  std::optional<double> tokens, expected_tokens;

  // Set where weighting by tokens fits the reference far better than the declared combination.
  std::optional<Reweighting> reweighted;

  bool counts_differ() const {
    return tokens && std::abs(*tokens - *expected_tokens) > margin::kSameNumber * *expected_tokens;
  }
  std::string describe_counts() const;

  // A loss that is this many times the reference's, as the backward pass is, was logged before a late division.
  void allow_for(double factor);

  // A loss that differs only in how the ranks' values were combined for the log says nothing of the step.
  bool differs() const { return loss && !loss->ok && !reweighted; }
};

struct LossInputs {
  const Step &reference, &candidate;
  const Step *truth, *repeat;
};

LossEvidence compare_losses(const LossInputs& inputs, const NoiseModel& model, const Overrides& overrides);

// The terms of all ranks' losses together, if the run counted them.
std::optional<double> tokens_of(const Step& step);

// A scalar as each rank has it; NaN where a rank has none, and empty if none has.
std::vector<double> by_rank(const Step& step, const std::string& key);

}  // namespace gradparity::diagnose::evidence
