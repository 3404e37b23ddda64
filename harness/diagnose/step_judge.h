// The one judge. It takes steps as they come, with or without a reference.
#pragma once

#include "harness/diagnose/decision/run_checks.h"
#include "harness/diagnose/decision/summary.h"

namespace gradparity::diagnose {

// It keeps the tensors of the latest two steps at most.
class StepJudge {
 public:
  struct Setup {
    bool has_reference = false, has_truth = false, has_repeat = false;
    bool sketched = false;   // some run has sketches, which compare only with sketches
    bool is_sample = false;  // of a longer run, in whose other steps an optimizer may step or a gradient show
    Overrides overrides;
  };

  explicit StepJudge(Setup setup) : setup_(std::move(setup)) { result_.overrides = setup_.overrides.list(); }
  StepJudge(const StepJudge&) = delete;
  StepJudge& operator=(const StepJudge&) = delete;

  // One step of each run that has it. Their numbers must rise, and may leave gaps. Throws InputError for a truth or a
  // repeat that has nothing to compare.
  void add(evidence::RunSteps steps);

  // Call once, after the last step.
  Judgement finish();

 private:
  void take(const evidence::RunSteps& steps, const evidence::RunSteps& next);
  evidence::RunSteps comparable(evidence::RunSteps steps) const;
  void compare(const evidence::RunSteps& steps, const evidence::RunSteps& next);
  void decide(const evidence::Evidence& evidence, const decision::Coverage& coverage);
  void judge_alone(const evidence::RunSteps& steps, const evidence::RunSteps& next);
  void judge_unpaired(const evidence::RunSteps& steps);
  void note_once(const Strings& notes);
  Doubt doubt_about_run();
  void note_limits();

  Setup setup_;
  Judgement result_;
  decision::Summary summary_{result_};
  evidence::History history_;
  evidence::RunSteps last_;
  std::optional<evidence::RunSteps> waiting_;  // for the next step, whose weights show its update

  decision::StepsSeen reference_, candidate_;
  decision::UnseenClip unseen_clip_;
  decision::UnmatchedScalerSkips skips_;
  Index common_steps_ = 0;
  std::vector<Finding> unpaired_findings_;  // which count only if no compared step has any
  Strings other_checks_;                    // notes for a pass with no reference

  Doubt obstacle_;        // why no further step can be judged
  Doubt doubt_;           // why there can be no pass, though a later step may still show a fault
  Doubt unbalanced_;      // why a step that should have a balance has none
  bool all_zero_ = true;  // every gradient of both runs, so far
  bool stopped_ = false, has_noted_ = false, has_looked_ = false, truth_should_measure_ = false;
  // Some step gave the two optimizers different gradients, so a sketch of its update is judged on samples alone.
  bool samples_updates_ = false;
};

}  // namespace gradparity::diagnose
