// The needs that several faults share.
#pragma once

#include "harness/faults/fault.h"

namespace gradparity::faults {

using parallel::Wrapper;

// Whether the gradient is reduced over ranks that hold the same elements, or summed over tp.
inline bool has_replicas(const Facts& facts, const Placement& placement) {
  return facts.size(placement.replica_axes) > 1;
}

inline bool has_partials(const Facts& facts, const Placement& placement) {
  return placement.partial && facts.size(parallel::kTp) > 1;
}

namespace needs {

inline bool fsdp_cuts(const Facts& facts, const Placement& placement) {
  return placement.wrapper == Wrapper::fsdp && facts.size(placement.shard_axes) > 1;
}

inline Need of_some_parameter(const std::string& words, bool (*test)(const Facts&, const Placement&)) {
  return {words, [test](const Facts& facts) { return facts.any([&](const Placement& p) { return test(facts, p); }); }};
}

inline Need several(const std::string& words, const AxisNames& axes) {
  return {words, [axes](const Facts& facts) { return facts.size(axes) > 1; }};
}

inline const Need ranks = several("more than one rank", parallel::kWorld);
inline const Need data_ranks = several("more than one data rank", parallel::kData);
inline const Need tp = several("tp > 1", parallel::kTp);
inline const Need fsdp_shards = of_some_parameter("a trained parameter that FSDP shards", fsdp_cuts);
inline const Need trained =
    of_some_parameter("a trained parameter", [](const Facts&, const Placement&) { return true; });
inline const Need shards =
    of_some_parameter("a trained parameter that FSDP or TP shards", [](const Facts& facts, const Placement& p) {
      return fsdp_cuts(facts, p) || (p.dim && facts.size(parallel::kTp) > 1);
    });
inline const Need reduction = of_some_parameter(
    "a gradient that is reduced, over data ranks or over tp",
    [](const Facts& facts, const Placement& p) { return facts.size(parallel::kData) > 1 || has_partials(facts, p); });
inline const Need no_scaler{"no loss scaler, which would skip the step",
                            [](const Facts& facts) { return facts.job.precision.loss_scale == 0; }};
inline const Need no_sp{"no sp", [](const Facts& facts) { return !facts.job.layout.sp; }};
inline const Need microbatches{"train.accumulation > 1",
                               [](const Facts& facts) { return facts.job.scenario.train.accumulation > 1; }};
inline const Need second_step{"a step after the first", [](const Facts& facts) {
                                return facts.limits.step.value_or(facts.job.scenario.train.steps - 1) > 0;
                              }};
inline const Need activations{"capture.activations set to true",
                              [](const Facts& facts) { return facts.job.activations; }};
inline const Need buffers{"a model with buffers",
                          [](const Facts& facts) { return !facts.blueprint().buffers.empty(); }};
inline const Need dropout{"model.dropout > 0",
                          [](const Facts& facts) { return facts.blueprint().options.value("dropout", Json(0)) > 0; }};
inline const Need scaler{"a loss scaler, as in fp16",
                         [](const Facts& facts) { return facts.job.precision.loss_scale > 1; }};
inline const Need clipping{"train.max_norm > 0",
                           [](const Facts& facts) { return facts.job.scenario.train.max_norm > 0; }};

}  // namespace needs
}  // namespace gradparity::faults
