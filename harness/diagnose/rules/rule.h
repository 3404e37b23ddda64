// A rule reads the evidence, and either names its cause or stays silent. A row of decision/order.cpp says when it is
// asked. Those in rules/balance and rules/own need no reference.
#pragma once

#include "harness/diagnose/evidence/evidence.h"
#include "harness/diagnose/rules/shared/wording.h"

namespace gradparity::diagnose::rules {

struct Question {
  const Evidence& evidence;
  Stage stage;
  const Selection& tensors;     // all of the stage's comparisons that count
  const Selection& suspects;    // those that the rule is to explain
  const SumChecks& unbalanced;  // in the stage `balance`, the gradients that it is to explain, the largest first
  const Replicas& replicas;

  const Step& step() const { return evidence.candidate(); }
  const Step* previous() const { return evidence.history.previous.get(); }  // may be null
  const Balance& balance() const { return evidence.balance; }
};

using Answer = std::optional<Finding>;
using Rule = Answer(const Question& asked);

// Those that compare with the reference, each in the file of its cause.
Rule structure, no_master_weights, cast_mismatch, non_finite, initial_state, buffer_divergence, unexplained,
    data_mismatch, collective_mismatch, missing_sync, forward_divergence, routing_mismatch, loss_scale_mismatch,
    missing_gradient, double_reduction, unsummed_input, stale_gradient, rank_scale, wrong_scale, loss_weighting,
    unequal_shares, loss_computation, backward_divergence, non_finite_norm, wrong_clip_norm, clipped_scale,
    wrong_threshold, not_updated, wrong_update, not_in_optimizer;

// Those that find a run contradicting its own records.
namespace own {

Rule non_finite, disagreeing_replicas, same_batches, reduced_twice, wrong_clip, unmoved_weights, diverging_update;

// What the first two would say of other tensors, or of the reference's.
std::vector<Finding> findings_for(const Anomalies& anomalies, const Step& step);

}  // namespace own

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
