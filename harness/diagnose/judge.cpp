#include "harness/diagnose/judge.h"

#include <algorithm>
#include <fmt/ranges.h>

#include "harness/capture/sketch.h"
#include "harness/core/error.h"
#include "harness/diagnose/decision/course.h"
#include "harness/diagnose/decision/doubts.h"
#include "harness/diagnose/decision/imbalance.h"
#include "harness/diagnose/decision/power.h"
#include "harness/diagnose/decision/root_cause.h"
#include "harness/diagnose/decision/self_check.h"
#include "harness/diagnose/decision/summary.h"
#include "harness/diagnose/evidence/found_loss.h"

namespace gradparity::diagnose {
namespace {

using namespace decision;
using capture::Capture;

bool has_sketches(const Capture* capture) {
  const auto sketched = [&](Index number) { return capture->step(number)->has_sketches(); };
  return capture != nullptr && std::ranges::any_of(capture->steps(), sketched);
}

void check_companion(const Capture* companion, const Step* step, const char* flag, const Step& reference) {
  if (companion == nullptr || reference.keys(Kind::grad).empty()) return;
  const auto shared = [&](const std::string& key) { return whole_values(step, key, reference.shape(key)).has_value(); };
  if (std::ranges::any_of(reference.keys(Kind::grad), shared)) return;
  throw InputError(
      "{}: this capture has none of the reference's gradients for step {}; record the same model and steps, or leave "
      "it out",
      flag, reference.number());
}

class Trial {
 public:
  Trial(const Capture& reference, const Capture& candidate, const JudgeOptions& options)
      : reference_(reference),
        candidate_(candidate),
        options_(options),
        overrides_(check_overrides({&reference, &candidate}, options.overrides)),
        sketched_(
            std::ranges::any_of(std::array{&reference, &candidate, options.truth, options.repeat}, has_sketches)) {
    result_.overrides = overrides_.list();
  }

  std::vector<Index> common_steps() const {
    std::vector<Index> steps;
    std::ranges::set_intersection(reference_.steps(), candidate_.steps(), std::back_inserter(steps));
    return steps;
  }

  // Takes each of those in turn.
  void add(Index number) {
    // Skips count for as long as a pass is open.
    if (stopped_ && (history_.failed || !result_.reason.empty())) return;
    skips_.add(*reference_.step(number), candidate_.step(number));
    stopped_ = stopped_ || !judge_step(number);
  }

  Judgement finish() {
    const std::vector<Index> steps = common_steps();
    const std::string spans =
        fmt::format("the reference has {} and the candidate {}", span_of_steps(reference_), span_of_steps(candidate_));
    if (steps.empty()) result_.reason = "the captures have no step in common: " + spans;
    if (!steps.empty() && reference_.steps() != candidate_.steps())
      result_.notes.insert(result_.notes.begin(), spans + "; only the common steps were compared");
    if (!steps.empty() && result_.findings.empty() && result_.reason.empty()) judge_course();
    summary_.finish();
    if (!result_.findings.empty()) {
      result_.verdict = Verdict::fail;
      result_.reason.clear();
    } else if (result_.reason.empty() && !result_.power) {
      result_.reason =
          "no gradient could be compared: each is zero, lost in rounding, left out, or from a step that a loss scaler "
          "skipped";
    } else if (result_.reason.empty()) {
      result_.verdict = Verdict::pass;
    }
    if (result_.verdict != Verdict::pass) result_.power.reset();
    if (sketched_ && result_.power && result_.power->update) {
      result_.notes.push_back(
          fmt::format("with sketches, a dense update is judged on {} elements of each weight", capture::kSamples));
      if (result_.power->update > Sharpness::kLastResort) {
        result_.notes.push_back(
            fmt::format("an error of {:.0f}% in the update could pass, as sketches judge a sparse one loosely, such as "
                        "an embedding's; whole tensors or a wider type would sharpen that",
                        100 * *result_.power->update));
      }
    }
    if (options_.truth != nullptr && result_.bounds == "dtype" && compute_is_coarse_ && !far_truth_) {
      result_.notes.emplace_back("the truth does not measure this run's rounding, so the bounds come from the dtype");
    }
    return std::move(result_);
  }

 private:
  // Sketches compare only with sketches.
  std::shared_ptr<const Step> step_of(const Capture* capture, Index number) const {
    if (capture == nullptr || !capture->has(number)) return nullptr;
    const auto step = evidence::at_final_scale(capture->step(number));
    return sketched_ ? capture::sketched(step) : step;
  }

  Sides sides_of(Index number) const {
    return {step_of(&reference_, number), step_of(&candidate_, number), step_of(options_.truth, number),
            step_of(options_.repeat, number)};
  }

  // Returns whether later steps can still be compared.
  bool judge_step(Index number) {
    const Sides sides = sides_of(number);
    result_.reason = unusable(*sides.reference, *sides.candidate);
    if (!result_.reason.empty()) return false;
    if (history_.steps == 0) {
      check_companion(options_.truth, sides.truth.get(), "--truth", *sides.reference);
      check_companion(options_.repeat, sides.repeat.get(), "--repeat", *sides.reference);
      history_.previous = step_of(candidate_.has(number - 1) ? &candidate_ : &reference_, number - 1);
      compute_is_coarse_ = noise::compute_dtype(*sides.reference) != DType::fp64;
    }
    const bool needs_next = !sides.record_updates() && !sides.copy_weights();
    const Evidence evidence = gather(sides, needs_next ? sides_of(number + 1) : Sides{}, history_, overrides_);
    check_repeat(evidence);
    const Coverage coverage = coverage_of(evidence);
    if (history_.lone_skips > 0 && !failing(evidence.state).empty() && !history_.failed) {
      doubt_ = fmt::format(
          "by step {} the weights have come further apart than is usual after a step that a loss scaler skipped in one "
          "run alone; start both at a lower loss scale",
          number);
      return false;
    }
    const Balance balance = balance_beside_reference(evidence);
    if (!history_.failed) decide(evidence, coverage, balance);
    // A capture without contributions never offered a balance, and the comparison leaves nothing open for it.
    summary_.add(evidence, coverage, evidence.candidate().first().contributions ? &balance : nullptr);
    remember(evidence, coverage, history_);
    far_truth_ = far_truth_ || evidence.truth == Truth::far;
    history_.failed = !result_.findings.empty();

    if (evidence.aborted()) {
      result_.reason = aborted(*sides.candidate);
      if (history_.failed) result_.notes.push_back(result_.reason);
    }
    return result_.reason.empty();
  }

  void decide(const Evidence& evidence, const Coverage& coverage, const Balance& balance) {
    result_.reason = unsound(evidence, coverage);
    if (!result_.reason.empty()) return;
    result_.findings = with_imbalance(find_causes(evidence, coverage), evidence, balance);
    if (std::string doubt = near_miss(evidence, coverage, result_.findings); !doubt.empty()) {
      result_.findings.clear();
      doubt_ = std::move(doubt);
    }
    result_.reason = distrust(evidence, coverage);
    if (!result_.findings.empty()) return;
    take(check_leftovers(evidence, coverage));
    // A later step may yet show a fault, so this does not end the trial.
    if (doubt_.empty()) doubt_ = unconvincing(evidence, coverage, !result_.power);
    unseen_clip_.add(evidence, coverage);
  }

  void take(Leftovers leftovers) {
    result_.findings = std::move(leftovers.findings);
    // Later steps only show the same again.
    for (const std::string& note : noted_ ? Strings{} : leftovers.notes) summary_.note(note);
    noted_ = noted_ || !leftovers.notes.empty();
  }

  void judge_uncompared() {
    for (Index number : candidate_.steps()) {
      if (reference_.has(number) || !result_.findings.empty()) continue;
      const auto step = candidate_.step(number);
      if (doubt_.empty()) doubt_ = aborted(*step);
      if (step->aborted().empty()) take(check_uncompared(*step, overrides_));
    }
  }

  // Call where no step has a finding.
  void judge_course() {
    judge_uncompared();
    if (auto finding = skips_.finding()) result_.findings = {std::move(*finding)};
    for (const std::string& doubt : {cut_short(reference_, candidate_), skips_.doubt(), doubt_, unseen_clip_.doubt(),
                                     idle_optimizer(candidate_, overrides_)}) {
      if (result_.reason.empty()) result_.reason = doubt;
    }
    result_.withheld = result_.findings.empty() && !result_.reason.empty();
  }

  const Capture &reference_, &candidate_;
  const JudgeOptions& options_;
  Overrides overrides_;
  bool sketched_;
  Judgement result_;
  Summary summary_{result_};
  History history_;
  UnseenClip unseen_clip_;
  LoneSkips skips_;
  std::string doubt_;
  bool compute_is_coarse_ = false, far_truth_ = false, noted_ = false, stopped_ = false;
};

// The headers, which are all that the verdict on a run's course asks of a step that has been judged.
std::shared_ptr<const Step> outline_of(const Step& step) {
  std::vector<capture::Record> records = step.records();
  for (capture::Record& record : records) {
    record.entries = std::vector<capture::Entry>();
    record.contributions.reset();
    record.collectives.reset();
  }
  return std::make_shared<const Step>(std::move(records));
}

}  // namespace

Judgement judge(const Capture& reference, const Capture& candidate, const JudgeOptions& options) {
  Trial trial(reference, candidate, options);
  for (Index number : trial.common_steps()) trial.add(number);
  return trial.finish();
}

struct StepwiseJudge::State {
  State(const Capture& reference, const Capture* truth)
      : options{.truth = truth}, trial(reference, candidate, options) {}

  Capture candidate;
  JudgeOptions options;
  Trial trial;
};

StepwiseJudge::StepwiseJudge(const Capture& reference, const Capture* truth)
    : state_(std::make_unique<State>(reference, truth)) {}

StepwiseJudge::~StepwiseJudge() = default;

void StepwiseJudge::add(const std::shared_ptr<const Step>& step) {
  state_->candidate.add(step);
  state_->trial.add(step->number());
  state_->candidate.add(outline_of(*step));
}

Judgement StepwiseJudge::finish() { return state_->trial.finish(); }

}  // namespace gradparity::diagnose
