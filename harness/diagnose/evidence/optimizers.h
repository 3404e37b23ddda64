// What a step's headers say of its optimizers.
#pragma once

#include "harness/capture/step.h"
#include "harness/core/text.h"

namespace gradparity::diagnose::evidence {

// The parameters of one optimizer that share their settings, over all ranks.
struct ParameterGroup {
  std::string optimizer;
  PatternIndex names;
  bool has_others = false;  // it holds tensors that it does not name, and may train parameters through those
  double lr = 0;
  std::optional<double> adaptive;  // the epsilon, if a step is about the learning rate, whatever the gradient's size
  Json settings;
  std::string at;      // the user's line that steps it
  std::string kernel;  // where an element's update has the same bits in any shard; else empty
};

class Optimizers {
 public:
  explicit Optimizers(const capture::Step& step);

  const std::vector<ParameterGroup>& groups() const { return groups_; }
  const ParameterGroup* group_of(const std::string& name) const;

  // Whether a parameter that no group names is in no optimizer.
  bool all_named() const;

 private:
  std::vector<ParameterGroup> groups_;
};

// How the optimizers of these keys' parameters differ between the runs, as in "lr is 0.4, and 0.1 in the reference".
Strings differing_settings(const capture::Step& reference, const capture::Step& candidate, const Strings& keys);

}  // namespace gradparity::diagnose::evidence
