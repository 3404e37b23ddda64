// A scenario's unsharded runs: the truth, the reference, and the weights that all runs start their steps from. Only the
// leader makes them.
#pragma once

#include "harness/run/capture_policy.h"
#include "harness/run/step_spool.h"

namespace gradparity::run {

// One step's weights, in parts that are small enough to send to every process.
using WeightParts = std::vector<StepSpool::Item>;

class Baselines {
 public:
  // All must outlive it.
  Baselines(const reference::Model& model, const scenario::Scenario& scenario, const Machine& machine,
            const CapturePolicy& policy);

  // Makes the truth, unless it is there. Returns whether it made one.
  bool make_truth();
  // Likewise. Only the latest reference is kept. With `data_ranks`, it takes those ranks' microbatches one by one.
  bool make_reference(const scenario::Precision& precision, std::optional<int> data_ranks);

  // Rounding decides between experts that nearly tie, so a run with experts has baselines of its own, which take its
  // choices. These are by step.
  void replay(const scenario::Precision& precision, const std::vector<reference::NamedTensors>& routing);

  const capture::Capture& truth() const { return truth_; }
  const capture::Capture& reference() const { return reference_; }
  const WeightParts& weights(int step) const { return common_[step]; }  // none for the first

 private:
  capture::Capture run(const scenario::Precision& precision, bool sets_weights,
                       const std::vector<reference::NamedTensors>& routing = {}, std::optional<int> data_ranks = {});
  WeightParts put_aside(const reference::NamedTensors& weights);

  const reference::Model& model_;
  const scenario::Scenario& scenario_;
  const Machine& machine_;
  const CapturePolicy& policy_;
  scenario::Precision exact_;
  StepSpool weights_spool_;
  std::vector<WeightParts> common_;
  bool has_truth_ = false;
  capture::Capture truth_, reference_;
  std::optional<std::pair<scenario::Precision, std::optional<int>>> reference_kind_;
};

}  // namespace gradparity::run
