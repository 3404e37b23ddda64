#include "harness/diagnose/step_judge.h"

#include <algorithm>

#include "harness/capture/sketch.h"
#include "harness/core/error.h"
#include "harness/core/text.h"
#include "harness/diagnose/decision/doubts.h"
#include "harness/diagnose/decision/power.h"
#include "harness/diagnose/decision/root_cause.h"
#include "harness/diagnose/evidence/balance.h"
#include "harness/diagnose/evidence/packed_weights.h"
#include "harness/diagnose/rules/rule.h"

namespace gradparity::diagnose {
namespace {

using namespace decision;

void check_baseline(const Step* step, const char* flag, const Step& reference) {
  const Strings& gradients = reference.keys(Kind::grad);
  const auto shared = [&](const std::string& key) { return whole_values(step, key, reference.shape(key)).has_value(); };
  if (gradients.empty() || std::ranges::any_of(gradients, shared)) return;
  throw InputError(
      "{}: this capture has none of the reference's gradients for step {}; record the same model and steps, or leave "
      "it out",
      flag, reference.number());
}

// Gradients are what a verdict is about, where a step has any.
bool ignores_all(const Step& step, const Overrides& overrides) {
  const Strings keys = step.keys(Kind::grad).empty() ? step.keys() : step.keys(Kind::grad);
  return std::ranges::all_of(keys, [&](const std::string& key) { return overrides.ignores(key); });
}

// For what is no fault of the candidate's, or need not be one.
void add_as_notes(const std::vector<Finding>& findings, const char* whose, const Step& step, Strings& notes) {
  for (const Finding& finding : findings) {
    notes.push_back(fmt::format("inspect finds in the {}, in step {}: {}{}", whose, step.number(), finding.message,
                                finding.axis && !finding.tensors.empty() ? ", such as " + finding.tensors[0] : ""));
  }
}

void note_reference(const Step& reference, const Replicas& replicas, Strings& notes) {
  std::vector<Finding> findings = rules::own::findings_for(replicas.faults, reference);
  for (const rules::Answer& answer : {rules::mismatch_in_trace(reference), rules::twice_in_trace(reference, false)}) {
    if (answer) findings.push_back(*answer);
  }
  add_as_notes(findings, "reference", reference, notes);
}

}  // namespace

void StepJudge::add(RunSteps steps) {
  for (auto* step : {&steps.reference, &steps.candidate, &steps.truth, &steps.repeat}) {
    if (*step) *step = evidence::without_packed_weights(*step);
  }
  if (steps.reference) reference_.add(*steps.reference, setup_.overrides);
  if (steps.candidate) candidate_.add(*steps.candidate, setup_.overrides);
  if (const auto waiting = std::exchange(waiting_, std::nullopt))
    take(*waiting, steps.number() == waiting->number() + 1 ? steps : RunSteps{});
  if (steps.shows_update_in_next_step()) {
    waiting_ = steps;
  } else {
    take(steps, {});
  }
}

void StepJudge::take(const RunSteps& steps, const RunSteps& next) {
  const RunSteps before = std::exchange(last_, steps);
  const bool follows = (before.reference || before.candidate) && before.number() + 1 == steps.number();
  // What was compared before a gap, in either run, says nothing of the weights and the optimizer after it.
  const bool continues = follows && before.candidate && (before.reference || !setup_.has_reference);
  if (!continues)
    history_ = {
        .failed = history_.failed, .took_microbatches = history_.took_microbatches, .counters = history_.counters};
  if (!steps.candidate) return;
  if (!setup_.has_reference) return stopped_ ? void() : judge_alone(steps, next);
  if (!steps.reference) return judge_unpaired(steps);

  ++common_steps_;
  if (stopped_ && (history_.failed || obstacle_)) return;
  skips_.add(*steps.reference, steps.candidate);  // these count for as long as a pass is open
  if (stopped_) return;
  if (history_.steps == 0 && follows)
    history_.previous = comparable({.candidate = before.candidate ? before.candidate : before.reference}).candidate;
  compare(comparable(steps), comparable(next));
  stopped_ = stopped_ || obstacle_;
}

RunSteps StepJudge::comparable(RunSteps steps) const {
  std::optional<evidence::LateFactor> first;
  for (auto* step : {&steps.candidate, &steps.reference, &steps.truth, &steps.repeat}) {
    if (*step) *step = at_final_scale(*step, first);
    if (*step && setup_.sketched) *step = capture::sketched(*step);
  }
  return steps;
}

void StepJudge::compare(const RunSteps& steps, const RunSteps& next) {
  obstacle_ = missing_data(*steps.reference, *steps.candidate);
  if (obstacle_) return;
  if (common_steps_ == 1) {
    if (setup_.has_truth) check_baseline(steps.truth.get(), "--truth", *steps.reference);
    if (setup_.has_repeat) check_baseline(steps.repeat.get(), "--repeat", *steps.reference);
    truth_should_measure_ = setup_.has_truth && noise::compute_dtype(*steps.reference) != DType::fp64;
  }
  const Evidence evidence = gather(steps, next, history_, setup_.overrides);
  check_repeat(evidence);
  const Coverage coverage = coverage_of(evidence);
  if (const Doubt drift = drift_after_skips(evidence)) {
    doubt_ = drift;
    stopped_ = true;
    return;
  }
  if (!history_.failed) decide(evidence, coverage);
  summary_.add(evidence, coverage);
  samples_updates_ = samples_updates_ || !evidence.has_same_update_inputs();
  remember(evidence, coverage, history_);
  truth_should_measure_ = truth_should_measure_ && evidence.truth != Truth::far;  // which has its own note
  history_.failed = !result_.findings.empty();
  if (evidence.aborted()) obstacle_ = aborted(*steps.candidate);
  if (evidence.aborted() && history_.failed) result_.notes.push_back(obstacle_->text);
}

void StepJudge::decide(const Evidence& evidence, const Coverage& coverage) {
  obstacle_ = reference_is_invalid(evidence, coverage);
  if (obstacle_) return;
  result_.findings = find_causes(evidence, coverage, Pairing::compared, {});
  if (const Doubt doubt = may_be_rounding(evidence, coverage, result_.findings)) {
    result_.findings.clear();
    doubt_ = doubt;
  }
  obstacle_ = baseline_mismatch(evidence, coverage);
  if (!result_.findings.empty()) return;
  if (!evidence.aborted()) {
    const auto [own, references] = check_open_replicas(evidence, coverage);
    result_.findings = find_causes(evidence, coverage, Pairing::matched, own);
    Strings notes;
    add_as_notes(rules::own::findings_for(own.harmless, evidence.candidate()), "candidate", evidence.candidate(),
                 notes);
    note_reference(evidence.reference(), references, notes);
    note_once(notes);
  }
  all_zero_ = all_zero_ && !evidence.gradients.empty() && std::ranges::all_of(evidence.gradients, [](const auto& each) {
                return each.direct.aa == 0 && each.direct.bb == 0;
              });
  if (!doubt_ && !(evidence.is_joined_besides() && result_.power))
    doubt_ = why_no_pass(evidence, coverage, !result_.power);
  unseen_clip_.add(evidence, coverage);
}

void StepJudge::judge_alone(const RunSteps& steps, const RunSteps& next) {
  const Step& step = *steps.candidate;
  obstacle_ = misread_axis(step);
  stopped_ = obstacle_.has_value();
  if (stopped_) return;
  if (other_checks_.empty()) other_checks_ = describe_other_checks(step, next.candidate != nullptr);
  const Evidence evidence = gather_alone(steps.candidate, next.candidate, history_, setup_.overrides);
  std::vector<Finding> found = find_causes(evidence, {}, Pairing::alone, evidence.replicas);
  const bool is_named = !found.empty() && found[0].cause != Cause::unexplained;
  if (result_.findings.empty() || is_named) result_.findings = std::move(found);
  summary_.add(evidence, coverage_alone(evidence, result_.findings));
  history_.previous = steps.candidate;
  has_looked_ = has_looked_ || !ignores_all(step, setup_.overrides);
  if (!doubt_) doubt_ = aborted(step);
  if (const auto odd = evidence.balance.left_out.find(evidence::kMayBeCarriedOver);
      setup_.is_sample && odd != evidence.balance.left_out.end()) {
    doubt_ = {
        Reason::missing_data,
        fmt::format("{} is not the sum of this step's contributions, but {}; see that it is cleared, or --ignore it "
                    "if it is meant to add up",
                    odd->second[0], odd->first)};
  }
  // A writer that knows nothing of the balance claims none.
  const bool is_expected = step.first().contributions || step.first().left_out.contains("contributions");
  if (is_expected && !unbalanced_ && !evidence.balance.unchecked.empty())
    unbalanced_ = {Reason::nothing_compared, "no step has a balance: " + evidence.balance.unchecked +
                                                 "; compare the run with a reference instead"};
  // Later steps only inherit what went wrong. But a sample begins midway, and some causes show by the step before.
  stopped_ = setup_.is_sample ? is_named : !result_.findings.empty();
}

void StepJudge::judge_unpaired(const RunSteps& steps) {
  const Step& step = *steps.candidate;
  if (history_.failed || obstacle_ || !unpaired_findings_.empty()) return;
  if (!doubt_) doubt_ = aborted(step);
  if (!step.aborted().empty()) return;
  const Evidence evidence = gather_unpaired(steps.candidate, history_, setup_.overrides);
  unpaired_findings_ = find_causes(evidence, {}, Pairing::unpaired, evidence.replicas);
  std::vector<Finding> possible = rules::own::findings_for(evidence.replicas.harmless, step);
  if (auto clip = rules::own::wrong_clip({evidence, Stage::clipping, {}, {}, {}, evidence.replicas}))
    possible.push_back(std::move(*clip));
  Strings notes;
  add_as_notes(possible, "candidate", step, notes);
  note_once(notes);
}

// Only the first notes are kept, since later steps repeat them.
void StepJudge::note_once(const Strings& notes) {
  for (const std::string& note : has_noted_ ? Strings{} : notes) summary_.note(note);
  has_noted_ = has_noted_ || !notes.empty();
}

// Call where no step has a finding.
Doubt StepJudge::doubt_about_run() {
  std::vector<Doubt> doubts;
  if (setup_.has_reference) {
    doubts = {ended_early(reference_, candidate_), skips_.doubt(), doubt_, unseen_clip_.doubt(),
              candidate_.idle_optimizer()};
    if (!result_.power && all_zero_) {
      doubts.emplace_back(NoVerdict{Reason::nothing_compared,
                                    "every gradient is exactly zero, in the reference too; see that the loss depends "
                                    "on the trained weights, and that some of its terms are not masked"});
    } else if (!result_.power) {
      doubts.emplace_back(
          NoVerdict{Reason::nothing_compared,
                    "no gradient could be compared: each is zero, lost in rounding, left out, or from a "
                    "step that a loss scaler skipped"});
    }
  } else if (result_.power && setup_.is_sample) {
    return doubt_;
  } else if (result_.power) {
    doubts = {doubt_, candidate_.ended_early("run", candidate_), candidate_.idle_optimizer()};
  } else {
    const char* nothing =
        result_.overrides.empty() ? "the capture has no tensor" : "--ignore leaves no gradient to check";
    doubts = {doubt_, unbalanced_, has_looked_ ? Doubt() : NoVerdict{Reason::nothing_compared, nothing}};
  }
  doubts.push_back(candidate_.zero_gradients());
  const auto first = std::ranges::find_if(doubts, &Doubt::has_value);
  return first == doubts.end() ? std::nullopt : *first;
}

void StepJudge::note_limits() {
  if (result_.verdict == Verdict::pass) std::ranges::copy(other_checks_, std::back_inserter(result_.notes));
  if (const auto update = setup_.sketched && result_.power ? result_.power->update : std::nullopt) {
    if (samples_updates_) {
      result_.notes.push_back(
          fmt::format("with sketches, a dense update is judged on {} elements of each weight", capture::kSamples));
    }
    if (update > OverallPower::kAlwaysCaught) {
      result_.notes.push_back(
          fmt::format("an error of {:.0f}% in the update could pass, as sketches judge a sparse one loosely, such as "
                      "an embedding's; whole tensors or a higher precision would sharpen that",
                      100 * *update));
    }
  }
  if (truth_should_measure_ && result_.bounds == "dtype")
    result_.notes.emplace_back("the truth does not measure this run's rounding, so the bounds come from the dtype");
}

Judgement StepJudge::finish() {
  if (const auto waiting = std::exchange(waiting_, std::nullopt)) take(*waiting, {});
  const std::string spans = fmt::format("the reference has {} and the candidate {}", list_steps(reference_.steps()),
                                        list_steps(candidate_.steps()));
  if (setup_.has_reference && common_steps_ == 0) {
    obstacle_ = {Reason::missing_data, "the captures have no step in common: " + spans};
  } else if (candidate_.steps().empty()) {
    obstacle_ = {Reason::missing_data, "the capture has no step"};
  } else if (setup_.has_reference && reference_.steps() != candidate_.steps() && !history_.took_microbatches) {
    result_.notes.insert(result_.notes.begin(), spans + "; only the common steps were compared");
  }
  if (result_.findings.empty() && !obstacle_) {
    result_.findings = unpaired_findings_;
    if (auto finding = skips_.finding()) result_.findings = {std::move(*finding)};
    obstacle_ = doubt_about_run();
  }
  summary_.finish();
  result_.verdict = result_.findings.empty() ? Verdict::pass : Verdict::fail;
  if (result_.findings.empty() && obstacle_) result_.withhold(*obstacle_);
  note_limits();
  return std::move(result_);
}

}  // namespace gradparity::diagnose
