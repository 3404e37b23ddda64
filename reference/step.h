// The training step on one device: what every sharded run is judged against.
#pragma once

#include <functional>
#include <vector>

#include "harness/scenario/scenario.h"
#include "reference/model.h"
#include "reference/optimizer.h"
#include "reference/routing.h"
#include "reference/tensor.h"

namespace gradparity::reference {

struct StepResult {
  bool skipped = false;  // the loss scaler met an overflow
  std::vector<capture::Flips> flips;
};

class PlainStep {
 public:
  // The model and the scenario must outlive the step.
  PlainStep(const Model& model, const scenario::Scenario& scenario, scenario::Precision precision,
            at::Device device = at::kCPU, bool activations = false);

  // Takes each microbatch in parts and the loss in chunks, as so many data ranks do, and so rounds as they do.
  void take_shapes_of(int data_ranks) {
    std::tie(parts_, loss_chunks_) = std::pair(data_ranks, scenario_.train.loss_chunks);
  }

  // Runs step `number`. Microbatch m takes the m-th run of batch / accumulation consecutive rows.
  // Each record goes to `keep` as it is made, in the capture format's order, and nothing writes to its tensor again.
  // A skipped step has no grad_norm or clipped/, and a parameter without a gradient no grad/.
  using Keep = std::function<void(const Record&)>;
  StepResult step(int number, const Keep& keep);

  // The next step's routers take these experts: see Routing.
  void pin(NamedTensors experts) { pinned_ = std::move(experts); }

  // The master weights, frozen ones too.
  const NamedTensors& weights() const { return weights_; }

  // Replaces these weights, cast to the master dtype. The optimizer keeps its state.
  void load_weights(const NamedTensors& weights);

 private:
  NamedTensors backward(int number, StepResult& result, const Keep& keep);
  void clip(NamedTensors& grads, const Keep& keep) const;
  void record(const std::string& prefix, const NamedTensors& tensors, const Keep& keep) const;

  const Model& model_;
  const scenario::Scenario& scenario_;
  scenario::Precision precision_;
  at::Device device_;
  bool activations_;
  int parts_ = 1;
  Index loss_chunks_ = 1;
  double loss_scale_;
  NamedTensors weights_, buffers_, pinned_;
  Optimizer optimizer_;
};

}  // namespace gradparity::reference
