// The causes, the stages of a step, and the reasons for no verdict, with their names in reports.
#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <ostream>

#include "harness/core/text.h"

namespace gradparity::diagnose {

// causes.cpp explains each.
enum class Cause : std::uint8_t {
  structure,
  initial_state,
  data_mismatch,
  forward_divergence,
  routing_mismatch,
  loss_computation,
  loss_scale_mismatch,
  buffer_divergence,
  backward_divergence,
  loss_weighting,
  missing_gradient,
  missing_sync,
  double_reduction,
  wrong_scale,
  stale_gradient,
  wrong_accumulation,
  wrong_clip_norm,
  cast_mismatch,
  non_finite,
  not_updated,
  wrong_update,
  collective_mismatch,
  unexplained,
};

// In the order in which the judge goes through a step.
enum class Stage : std::uint8_t {
  structure,
  state,
  data,
  forward,
  loss,
  backward,
  balance,  // each gradient against the sum of what autograd produced for it, which needs no reference
  gradients,
  clipping,
  update,
  scale,  // no stage, but listed with them where it went unchecked: a factor common to the loss and all gradients
};

// Why there is no verdict. docs/reports.md explains each.
enum class Reason : std::uint8_t {
  // The run
  not_run,
  run_failed,
  timed_out,
  interrupted,
  files_unprotected,
  no_optimizer_step,
  not_recordable,
  // Its capture
  missing_data,
  unknown_axis_role,
  step_aborted,
  ended_early,
  optimizer_idle,
  loss_scaler_skips,
  // The reference
  no_reference,
  reference_differs,
  reference_invalid,
  baseline_mismatch,
  // The comparison
  nothing_compared,
  tolerance_too_wide,
  may_be_rounding,
  read_after_clip,
  fault_had_no_effect,
};

// In the order of the enum.
const Strings& names_of(Cause);
const Strings& names_of(Stage);
const Strings& names_of(Reason);

// A value of one of these, or none, as a report holds it. A report of a later release may have a name that this one
// does not know, which is kept as it is.
template <class Enum>
class Named {
 public:
  Named() = default;
  Named(Enum value) : name_(names_of(value).at(static_cast<std::size_t>(value))) {}
  explicit Named(std::string name) : name_(std::move(name)) {}

  const std::string& name() const { return name_; }
  bool empty() const { return name_.empty(); }

  std::optional<Enum> known() const {
    const Strings& names = names_of(Enum{});
    const auto found = std::ranges::find(names, name_);
    return found == names.end() ? std::nullopt : std::optional(static_cast<Enum>(found - names.begin()));
  }

  bool operator==(const Named&) const = default;
  friend std::ostream& operator<<(std::ostream& stream, const Named& named) { return stream << named.name_; }

 private:
  std::string name_;
};

}  // namespace gradparity::diagnose
