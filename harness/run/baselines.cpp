#include "harness/run/baselines.h"

#include <c10/core/DeviceGuard.h>

#include "harness/run/recording.h"
#include "reference/step.h"

namespace gradparity::run {

using scenario::Precision;

Baselines::Baselines(const reference::Model& model, const scenario::Scenario& scenario, const Machine& machine,
                     const CapturePolicy& policy)
    : model_(model),
      scenario_(scenario),
      machine_(machine),
      policy_(policy),
      exact_(Precision::of(policy.mode.truth)),
      weights_spool_(scenario.train.steps),
      common_(scenario.train.steps) {}

bool Baselines::make_truth() {
  if (std::exchange(has_truth_, true)) return false;
  truth_ = run(exact_, true);
  return true;
}

bool Baselines::make_reference(const Precision& precision, std::optional<int> data_ranks) {
  if (reference_kind_ == std::pair(precision, data_ranks)) return false;
  reference_ = {};
  reference_ = precision == exact_ ? truth_ : run(precision, false, {}, data_ranks);
  reference_kind_ = {precision, data_ranks};
  return true;
}

void Baselines::replay(const Precision& precision, const std::vector<reference::NamedTensors>& routing) {
  truth_ = reference_ = {};
  truth_ = run(exact_, false, routing);
  reference_ = precision == exact_ ? truth_ : run(precision, false, routing);
}

WeightParts Baselines::put_aside(const reference::NamedTensors& weights) {
  constexpr std::size_t kPartBytes = std::size_t{16} << 20U;
  WeightParts parts;
  capture::Safetensors part;
  std::size_t bytes = 0;
  for (const auto& [name, weight] : weights) {
    if (!model_.blueprint().parameter(name).trainable) continue;
    bytes += (part.tensors[name] = stored(weight.to(at::kCPU, at::kFloat))).bytes();
    if (bytes < kPartBytes) continue;
    parts.push_back(weights_spool_.put(std::exchange(part, {})));
    bytes = 0;
  }
  if (!part.tensors.empty()) parts.push_back(weights_spool_.put(std::move(part)));
  return parts;
}

// Note [Common weights]
// Adam turns a rounding error in a tiny gradient into a whole step, so runs that are all correct drift apart, and the
// bounds of later steps would have to allow for it. Instead every run starts each step from the truth's weights,
// rounded to fp32. Optimizer state is never touched, so a fault in it still shows.
capture::Capture Baselines::run(const Precision& precision, bool sets_weights,
                                const std::vector<reference::NamedTensors>& routing, std::optional<int> data_ranks) {
  const bool large = is_large(model_.blueprint());
  if (large) release_memory();
  machine_.use_cores(data_ranks.value_or(1), large);  // the bits of a matrix product may depend on the threads
  const c10::DeviceGuard on_device(machine_.device());
  const parallel::RunSetup job{model_, scenario_, {}, precision, machine_.device(), *scenario_.capture.activations};
  reference::PlainStep plain(model_, scenario_, precision, job.device, job.activations);
  if (data_ranks) plain.take_shapes_of(*data_ranks);
  // The judge has no use for a truth's clipped gradients, which are a quarter of its size.
  const bool keeps_clipped = policy_.saved || std::ranges::count(scenario_.precisions, precision) > 0;
  const bool weights_alone = model_.blueprint().experts > 0 && routing.empty();
  StepSpool spool(scenario_.train.steps);
  capture::Capture capture;
  for (int step = 0; step < scenario_.train.steps; ++step) {
    if (sets_weights && step > 0 && scenario_.train.common_weights) common_[step] = put_aside(plain.weights());
    if (weights_alone && step + 1 == scenario_.train.steps) break;
    for (const StepSpool::Item& part : common_[step]) plain.load_weights(tensors_of(part()));
    if (step < std::ssize(routing)) plain.pin(routing[step]);
    std::vector records{blank_record(job, 0, step)};
    capture::Record& record = records[0];
    const reference::StepResult result = plain.step(step, [&](const reference::Record& tensor) {
      if (weights_alone || (!keeps_clipped && capture::kind(tensor.key) == capture::Kind::clipped)) return;
      policy_.mode.sketch ? add_sketched({whole_entry(tensor)}, record) : record.entries.push_back(whole_entry(tensor));
    });
    record.same_bits = data_ranks.has_value();
    record.skipped = result.skipped;
    record.routing = result.flips;
    record = policy_.as_evidence(std::move(record));
    if (!weights_alone) spool.put(std::make_shared<const capture::Step>(std::move(records)), capture);
  }
  return capture;
}

}  // namespace gradparity::run
