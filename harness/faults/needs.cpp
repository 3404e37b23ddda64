#include "harness/faults/needs.h"

namespace gradparity::faults {

using parallel::Wrapper;

bool has_replicas(const Facts& facts, const Placement& placement) { return facts.size(placement.replica_axes) > 1; }

bool has_partials(const Facts& facts, const Placement& placement) {
  return placement.partial && facts.size(parallel::kTp) > 1;
}

namespace needs {
namespace {

bool fsdp_cuts(const Facts& facts, const Placement& placement) {
  return placement.wrapper == Wrapper::fsdp && facts.size(placement.shard_axes) > 1;
}

Need of_some_parameter(const std::string& words, bool (*test)(const Facts&, const Placement&)) {
  return {words, [test](const Facts& facts) { return facts.any([&](const Placement& p) { return test(facts, p); }); }};
}

}  // namespace

Need several(const std::string& words, const AxisNames& axes) {
  return {words, [axes](const Facts& facts) { return facts.size(axes) > 1; }};
}

Need ranks() { return several("more than one rank", parallel::kWorld); }
Need data_ranks() { return several("more than one data rank", parallel::kData); }
Need tp() { return several("tp > 1", parallel::kTp); }
Need fsdp_shards() { return of_some_parameter("a trained parameter that FSDP shards", fsdp_cuts); }

Need trained() {
  return of_some_parameter("a trained parameter", [](const Facts&, const Placement&) { return true; });
}

Need shards() {
  return of_some_parameter("a trained parameter that FSDP or TP shards", [](const Facts& facts, const Placement& p) {
    return fsdp_cuts(facts, p) || (p.dim && facts.size(parallel::kTp) > 1);
  });
}

Need reduction() {
  return of_some_parameter(
      "a gradient that is reduced, over data ranks or over tp",
      [](const Facts& facts, const Placement& p) { return facts.size(parallel::kData) > 1 || has_partials(facts, p); });
}

Need no_scaler() {
  return {"no loss scaler, which would skip the step",
          [](const Facts& facts) { return facts.job.precision.loss_scale == 0; }};
}

Need no_sp() {
  return {"no sp", [](const Facts& facts) { return !facts.job.layout.sp; }};
}

Need microbatches() {
  return {"train.accumulation > 1", [](const Facts& facts) { return facts.job.scenario.train.accumulation > 1; }};
}

Need second_step() {
  return {"a step after the first",
          [](const Facts& facts) { return facts.limits.step.value_or(facts.job.scenario.train.steps - 1) > 0; }};
}

Need activations() {
  return {"capture.activations set to true", [](const Facts& facts) { return facts.job.activations; }};
}

Need buffers() {
  return {"a model with buffers", [](const Facts& facts) { return !facts.blueprint().buffers.empty(); }};
}

Need dropout() {
  return {"model.dropout > 0",
          [](const Facts& facts) { return facts.blueprint().options.value("dropout", Json(0)) > 0; }};
}

Need scaler() {
  return {"a loss scaler, as in fp16", [](const Facts& facts) { return facts.job.precision.loss_scale > 1; }};
}

Need clipping() {
  return {"train.max_norm > 0", [](const Facts& facts) { return facts.job.scenario.train.max_norm > 0; }};
}

}  // namespace needs
}  // namespace gradparity::faults
