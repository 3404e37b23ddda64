// Everything that is measured of one step. It is gathered once and never changed: rules read it, and the decision says
// which of it counts.
#pragma once

#include "harness/diagnose/evidence/activations.h"
#include "harness/diagnose/evidence/balance.h"
#include "harness/diagnose/evidence/clipping.h"
#include "harness/diagnose/evidence/comparison.h"
#include "harness/diagnose/evidence/loss.h"
#include "harness/diagnose/evidence/replicas.h"
#include "harness/diagnose/evidence/run_steps.h"

namespace gradparity::diagnose::evidence {

// What a truth is good for. Only one that measures is a baseline.
enum class Truth : std::uint8_t {
  none,
  no_finer,  // than the reference, or the reference is finer than the candidate
  far,       // from both runs, which share that error and are near each other
  measures,
};

// What a step is held against.
enum class Pairing : std::uint8_t {
  compared,  // the reference's step
  matched,   // itself, after that comparison has found nothing
  unpaired,  // itself, as the reference lacks this step
  alone,     // itself, as there is no reference
};

// With no reference it has only `balance`, the clip's audit, `replicas` and `next`.
struct Evidence {
  RunSteps runs;
  const History& history;
  const Overrides& overrides;

  DType compute = DType::fp32, reference_compute = DType::fp32;
  Truth truth = Truth::none;
  std::map<std::string, double> far_by;  // the distance of each of the reference's gradients from a truth that is far
  NoiseModel noise;                      // with what is typical of the gradients

  Comparisons state;  // weights, buffers and optimizer state
  Strings counters;   // the buffers among them that were summed over the ranks
  RowMatches rows;
  Comparisons fixed_inputs;  // those without rows
  Activations forward, backward;
  RoutingEvidence routing;
  LossEvidence loss;
  Comparisons gradients;
  Comparisons doubtful;  // gradients within their bounds that the dtype alone would not excuse, held to that
  Scales scale;
  Balances balances;
  Balance balance;  // the candidate's, without the gradients that are changed on purpose
  ClipEvidence clipping;
  Comparisons updates;
  Comparisons buffers;  // after the step
  Replicas replicas;
  std::shared_ptr<const Step> next;  // whose weights stand in for updated ones; may be null

  const Step& reference() const { return *runs.reference; }
  const Step& candidate() const { return *runs.candidate; }
  Index step() const { return candidate().number(); }
  bool measured() const { return truth == Truth::measures; }
  const Step* baseline_truth() const { return measured() ? runs.truth.get() : nullptr; }

  // A loss scaler skipped the step on all of the candidate's ranks, or in the reference alone.
  bool skipped() const;
  // It did, and the gradients are not finite.
  bool overflowed() const;
  bool aborted() const { return !candidate().aborted().empty(); }

  bool is_made_for_candidate() const;  // the reference, by `check`
  // In the same types, so that what the reference says of its roundings holds for the candidate's.
  bool computes_alike() const;
  // The reference has measured its gradients' noise itself.
  bool has_stated_noise() const;
  // Earlier steps took the microbatches one by one. This one only adds whether their split matters.
  bool is_joined_besides() const;
  // Both runs' losses got the same bits, and neither computed in 16 bits from there on.
  bool has_same_loss_inputs() const;
  // The reference's optimizer got the candidate's gradients, in this step and those before.
  bool has_same_update_inputs() const;

  Selection of(Stage stage) const;
};

// `next` holds the following step, for captures that show an update only as the next step's weights.
Evidence gather(const RunSteps& runs, const RunSteps& next, const History& history, const Overrides& overrides);
Evidence gather_alone(std::shared_ptr<const Step> step, std::shared_ptr<const Step> next, const History& history,
                      const Overrides& overrides);
Evidence gather_unpaired(std::shared_ptr<const Step> step, const History& history, const Overrides& overrides);

}  // namespace gradparity::diagnose::evidence
