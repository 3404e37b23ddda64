// The judge of a watched run, whose steps come a few at a time for as long as it lasts.
#pragma once

#include "harness/capture/capture.h"
#include "harness/diagnose/decision/run_checks.h"

namespace gradparity::diagnose {

// Each sample is judged with no reference, and only a few numbers of it are kept.
class SampleJudge {
 public:
  explicit SampleJudge(std::vector<Override> overrides) : overrides_(std::move(overrides)) {}

  // Returns the findings whose cause no earlier sample had. Throws InputError if the ranks' records do not fit
  // together.
  std::vector<Finding> add(const capture::Capture& sample);

  // Whether the last sample is the one whose tensors the judgement lists: the first that failed, or else the latest.
  bool shows_the_last() const { return shows_the_last_; }

  // Of all samples so far.
  Judgement judgement(Index taken = 0) const;  // `taken` counts all of the job's steps, if that is known

 private:
  void remember(const Judgement& judged, const std::vector<Index>& steps);

  std::vector<Override> overrides_;
  Judgement shown_;
  bool shows_the_last_ = false;
  decision::StepsSeen seen_;
  std::vector<Finding> findings_;
  std::vector<Sample> samples_;
  Index count_ = 0, per_entry_ = 1;  // of samples, and how many an entry of `samples_` stands for
  std::optional<Power> power_;
  std::set<Stage> checked_;
  Strings warnings_;
  Doubt first_doubt_, standing_doubt_;  // a later sample that passes lifts the second, unless it is of missing data
  Index doubted_ = 0;
};

}  // namespace gradparity::diagnose
