// The judge: compares two captures, or one with itself, and names the cause of the earliest difference.
#pragma once

#include <vector>

#include "harness/capture/capture.h"
#include "harness/diagnose/judgement.h"

namespace gradparity::diagnose {

struct JudgeOptions {
  const capture::Capture* truth = nullptr;   // the reference in a finer precision: it makes the bounds measured
  const capture::Capture* repeat = nullptr;  // the reference once more: its distance widens the bounds
  std::vector<Override> overrides;           // the last that matches a key holds
};

// Throws InputError for an override that matches nothing, and for a truth or repeat that has nothing to compare.
Judgement judge(const capture::Capture& reference, const capture::Capture& candidate, const JudgeOptions& options = {});

// The same verdict, on a candidate whose steps come one by one and hold their updated weights. It keeps the tensors of
// the latest step alone.
class StepwiseJudge {
 public:
  // Both must outlive it. The truth may be null.
  StepwiseJudge(const capture::Capture& reference, const capture::Capture* truth);
  ~StepwiseJudge();

  void add(const std::shared_ptr<const capture::Step>& step);  // in order, and only those that the reference has
  Judgement finish();

 private:
  struct State;
  std::unique_ptr<State> state_;
};

// The verdict with no reference: the balance, the clip, and what the ranks' own records contradict.
Judgement judge_alone(const capture::Capture& capture, const std::vector<Override>& overrides = {});

}  // namespace gradparity::diagnose
