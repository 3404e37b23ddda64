// What one run's tensors show by themselves: values that are not finite, and replicas that disagree.
#pragma once

#include "harness/diagnose/evidence/comparison.h"

namespace gradparity::diagnose::evidence {

// One key of a step, with the data ranks' batches joined.
struct Joined {
  std::string key;
  TensorPtr tensor;
  double norm = 0;
};

// Nothing if part of it is missing.
std::optional<Joined> joined(const Step& step, const std::string& key);

struct Anomalies {
  std::vector<Joined> non_finite;  // unless a loss scaler skipped the step
  // The earliest stage whose replicas disagree, along one axis. `disagreeing` is empty if there is none.
  Stage stage = Stage::state;
  std::string axis;
  Strings disagreeing;
};

struct Replicas {
  Anomalies faults;    // in tensors that every replica must share
  Anomalies harmless;  // in those that may differ between ranks on purpose
  std::vector<Joined> gradients;
  bool same_update_inputs = false;  // every replica's optimizer is known to get the same gradients, bit for bit
};

// Of every key.
Replicas check_all_replicas(const Step& step, const Overrides& overrides);

// By key: one run's tensor, and whether the user bounds it.
using Compared = std::map<std::string, std::pair<const Tensor*, bool>>;

// Of the keys that a comparison with the other run has left open.
Replicas check_open_replicas(const Step& step, const Compared& compared, const Overrides& overrides);

}  // namespace gradparity::diagnose::evidence
