// The parts that `gather` puts together, in its order. Each reads only what was gathered before it.
#pragma once

#include "harness/diagnose/evidence/comparison.h"
#include "harness/diagnose/evidence/evidence.h"

namespace gradparity::diagnose::evidence {

// The keys of one kind that both runs have, measured but not yet bounded.
Comparisons measure_kind(Kind kind, const Evidence& so_far);

// Adds what the reference has found out by itself to the observations of these gradients or activations.
void take_stated_noise(Comparisons& stage, const Evidence& so_far);

// Adds the rounding that a vector may have kept, if it is next to nothing beside its module's largest matrix.
void allow_for_cancelling(Comparisons& gradients, const NoiseModel& model);

// Whether the two runs share most of their distance from the truth, as when a model rounds an input that it is very
// sensitive to. Such a distance says nothing of how far apart they may be.
bool truth_is_far(const Comparisons& gradients, const noise::Rounding& rounding, Index step);

// A truth, a repeat, drift or large neighbours can widen a bound until a plain fault fits in it. These are the
// gradients that only such a widening lets through, compared with the reference alone. `terms` are the loss's.
Comparisons doubtful_among(const Comparisons& gradients, const NoiseModel& model, std::optional<double> terms);

// Two commands in 16 bits whose forward passes have given the same bits, though neither claims that.
bool may_round_alike(const Evidence& plain);

// Whether they are to be held to the same bits in their backward passes too, as `sharp` does.
bool do_round_alike(const Evidence& plain, const Evidence& sharp);

// Bounds all of it in step 0, and the weights alone after that.
Comparisons compare_state(const Evidence& so_far);

// Puts the ranks' sum in the place of each buffer that counts a rank's own tokens. Returns their keys.
Strings sum_counters(Comparisons& state, const Evidence& so_far);

// The keys of such buffers that cannot be summed, since the reference has counted one rank's tokens alone.
Strings counters_of_one_rank(const Evidence& so_far);

// The relative error of this step's gradients that the weights' distance from the reference's explains.
double drift_of(const Evidence& so_far);

// Bounds the buffers and the optimizer's state of a later step. They are computed as gradients are, so need the drift.
void bound_statistics(Comparisons& state, const Evidence& so_far, const NoiseModel& drifted);

// The batch: whose rows are whose, and the inputs that have none.
RowMatches match_all_rows(const Evidence& so_far);
Comparisons compare_fixed_inputs(const Evidence& so_far);

// Without the gradients that the reference changes alike after its backward pass.
Balance balance_beside_reference(const Evidence& so_far);

// Without those whose optimizer sat out the step before, which may be null.
Balance balance_alone(const Step& step, const Step* previous, const Overrides& overrides);

// Each result compares the updates, `updated - param`, but keeps the tensors of the updated weights.
// `direct` holds the candidate's move against the baseline's, except that its `dd` is between the updated weights,
// and its `peak_b` is the largest update of any element, judged or not.
Comparisons compare_updates(const Evidence& so_far, const RunSteps& next);

// Each updated_buffer/ that both runs have. A moving average changes little in a step, so the bound is on its change.
Comparisons compare_updated_buffers(const Evidence& so_far);

}  // namespace gradparity::diagnose::evidence
