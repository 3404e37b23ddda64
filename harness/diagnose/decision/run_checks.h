// What shows only over a whole run: steps that never came, steps that were skipped, and a clip that nobody saw.
#pragma once

#include "harness/diagnose/decision/coverage.h"

namespace gradparity::diagnose::decision {

// Nothing unless an error cut the step short.
Doubt aborted(const Step& step);

// The steps that a run has shown so far.
class StepsSeen {
 public:
  void add(const Step& step, const Overrides& overrides);

  const std::vector<Index>& steps() const { return steps_; }

  // Why a run that stops where it does allows no pass. `other` is the run that it is compared with, or itself.
  Doubt ended_early(const char* who, const StepsSeen& other) const;
  bool says_where_it_ends() const { return asked_.has_value(); }

  // An optimizer took none of the steps.
  Doubt idle_optimizer() const;

  // Autograd has given some trained parameters nothing but zeros, in which no fault can show.
  Doubt zero_gradients() const;

 private:
  std::vector<Index> steps_;
  std::optional<Index> asked_;  // the last step that was to be recorded
  bool loop_ended_ = false;     // by itself, without an error
  std::set<std::string> never_stepped_;
  std::map<std::string, bool> has_shown_;  // by the gradient's key
};

// Both have steps.
Doubt ended_early(const StepsSeen& reference, const StepsSeen& candidate);

// Steps that the candidate's loss scaler skipped and the reference's took.
class UnmatchedScalerSkips {
 public:
  void add(const Step& reference, const std::shared_ptr<const Step>& candidate);
  std::optional<Finding> finding() const;  // there are more than sharding explains, and it never trained again
  Doubt doubt() const;

 private:
  Index explicable() const;

  Index all_ = 0, since_last_update_ = 0;
  std::shared_ptr<const Step> first_;  // of those since the last update
  double terms_ = 1;
};

// A clip gives any gradients the same norm, so where it came before they were read it hides a common factor.
class UnseenClip {
 public:
  void add(const Evidence& evidence, const Coverage& coverage);
  Doubt doubt() const;

 private:
  std::optional<std::pair<Index, double>> met_;  // the first step that shows a clip, and its threshold
  std::set<double> suggested_;
  double largest_ = 0;  // gradient norm that is not at a clip's threshold
};

}  // namespace gradparity::diagnose::decision
