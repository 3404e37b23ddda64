// The causes, the stages of a step, and the reasons for no verdict, with their names in reports.
#pragma once

#include <ostream>

#include "harness/core/enums.h"

namespace gradparity::diagnose {

// causes.cpp explains each.
GRADPARITY_ENUM(Cause, structure, initial_state, data_mismatch, forward_divergence, routing_mismatch, loss_computation,
                loss_scale_mismatch, buffer_divergence, backward_divergence, loss_weighting, missing_gradient,
                missing_sync, double_reduction, wrong_scale, stale_gradient, wrong_accumulation, wrong_clip_norm,
                cast_mismatch, non_finite, not_updated, wrong_update, collective_mismatch, missing_wait,
                shared_randomness, wrong_schedule, stale_copy, not_restored, unexplained);

// In the order in which the judge goes through a step. `balance` holds each gradient against the sum of what autograd
// produced for it. `scale` is no stage, but is listed with them where a factor common to the loss and all gradients
// went unchecked.
GRADPARITY_ENUM(Stage, structure, state, data, forward, loss, backward, balance, gradients, clipping, update, scale);

// Why there is no verdict. docs/reports.md explains each.
GRADPARITY_ENUM(Reason, not_run, run_failed, timed_out, interrupted, files_unprotected, no_optimizer_step,
                not_recordable, missing_data, unknown_axis_role, step_aborted, ended_early, optimizer_idle,
                loss_scaler_skips, no_reference, reference_differs, reference_invalid, baseline_mismatch,
                nothing_compared, tolerance_too_wide, may_be_rounding, read_after_clip, fault_had_no_effect,
                gradients_stay_zero, no_checkpoint);

// A value of one of these, or none, as a report holds it. A report of a later release may have a name that this one
// does not know, which is kept as it is.
template <class Enum>
class Named {
 public:
  Named() = default;
  Named(Enum value) : name_(name_of(value)) {}
  explicit Named(std::string name) : name_(std::move(name)) {}

  const std::string& name() const { return name_; }
  bool empty() const { return name_.empty(); }

  std::optional<Enum> known() const { return value_named<Enum>(name_); }
  bool operator==(const Named&) const = default;
  friend std::ostream& operator<<(std::ostream& stream, const Named& named) { return stream << named.name_; }

 private:
  std::string name_;
};

}  // namespace gradparity::diagnose
