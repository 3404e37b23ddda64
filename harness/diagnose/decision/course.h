// What shows only over a whole run: steps that never came, steps that were skipped, and a clip that nobody saw.
#pragma once

#include "harness/capture/capture.h"
#include "harness/diagnose/decision/coverage.h"

namespace gradparity::diagnose::decision {

// "steps 0 to 2"
std::string span_of_steps(const capture::Capture& capture);

// Throws InputError for a pattern that fits no key of these captures.
Overrides check_overrides(const std::vector<const capture::Capture*>& captures, const std::vector<Override>& list);

// Empty unless an error cut the step short.
std::string aborted(const Step& step);

// Why a run that stops where it does allows no pass; empty if it does. Both captures have steps.
std::string cut_short(const capture::Capture& reference, const capture::Capture& candidate);
std::string cut_short(const capture::Capture& alone);

// Why a run with an optimizer that took none of its steps allows no pass; empty if each took one.
std::string idle_optimizer(const capture::Capture& run, const Overrides& overrides);

// Steps that the candidate's loss scaler skipped and the reference's took.
class LoneSkips {
 public:
  void add(const Step& reference, const std::shared_ptr<const Step>& candidate);
  std::optional<Finding> finding() const;  // there are more than sharding explains, and it never trained again
  std::string doubt() const;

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
  std::string doubt() const;

 private:
  std::optional<std::pair<Index, double>> met_;  // the first step that shows a clip, and its threshold
  std::set<double> suggested_;
  double largest_ = 0;  // of the norms that are none
};

}  // namespace gradparity::diagnose::decision
