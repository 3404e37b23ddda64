#include "harness/diagnose/names.h"

namespace gradparity::diagnose {

const Strings& names_of(Cause) {
  static const Strings kNames{"structure",           "initial_state",       "data_mismatch",       "forward_divergence",
                              "routing_mismatch",    "loss_computation",    "loss_scale_mismatch", "buffer_divergence",
                              "backward_divergence", "loss_weighting",      "missing_gradient",    "missing_sync",
                              "double_reduction",    "wrong_scale",         "stale_gradient",      "wrong_accumulation",
                              "wrong_clip_norm",     "cast_mismatch",       "non_finite",          "not_updated",
                              "wrong_update",        "collective_mismatch", "unexplained"};
  return kNames;
}

const Strings& names_of(Stage) {
  static const Strings kNames{"structure", "state",     "data",     "forward", "loss", "backward",
                              "balance",   "gradients", "clipping", "update",  "scale"};
  return kNames;
}

const Strings& names_of(Reason) {
  static const Strings kNames{"not_run",           "run_failed",         "timed_out",          "interrupted",
                              "files_unprotected", "no_optimizer_step",  "not_recordable",     "missing_data",
                              "unknown_axis_role", "step_aborted",       "ended_early",        "optimizer_idle",
                              "loss_scaler_skips", "no_reference",       "reference_differs",  "reference_invalid",
                              "baseline_mismatch", "nothing_compared",   "tolerance_too_wide", "may_be_rounding",
                              "read_after_clip",   "fault_had_no_effect"};
  return kNames;
}

}  // namespace gradparity::diagnose
