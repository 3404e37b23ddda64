// The verdict on a capture that has no reference.

#include <algorithm>

#include "harness/core/words.h"
#include "harness/diagnose/decision/axes.h"
#include "harness/diagnose/decision/course.h"
#include "harness/diagnose/decision/self_check.h"
#include "harness/diagnose/decision/summary.h"
#include "harness/diagnose/judge.h"
#include "harness/diagnose/rules/shared/wording.h"

namespace gradparity::diagnose {
namespace {

using namespace decision;

std::string describe_factor(const Step& step, const Balance& balance) {
  std::string meaning = balance.factor == 1 ? ", as after a sum" : "";
  for (const rules::MeshFactor& known : rules::mesh_factors(step)) {
    if (meaning.empty() && std::abs(balance.factor / known.value - 1) < margin::kLostWeight)
      meaning = ", which is " + known.meaning;
  }
  if (balance.factor != balance.usual)
    meaning += fmt::format(", where the way in which its losses combine gives {:.4g}", balance.usual);
  return fmt::format(
      "in step {} the gradients are {:.4g} times the sum of their contributions{}; only a reference can tell whether "
      "that is right",
      step.number(), balance.factor, meaning);
}

std::string why_no_clip(const Step& step, const Alone& found) {
  if (!found.findings.empty()) return "an earlier stage failed";
  if (!step.skipped().empty()) return "a loss scaler skipped the step";
  return failing(found.clipping.clipped).empty() ? "the run logged no norm, and no clip bit"
                                                 : "the gradients were changed by a clip with no known threshold";
}

void note_unclipped(const Step& step, Alone& found) {
  if (step.first().clips.empty() || found.clipping.norms.empty()) return;
  std::set<std::string> left(step.keys(Kind::grad).begin(), step.keys(Kind::grad).end());
  for (const NormAudit& norm : found.clipping.norms) {
    for (const std::string& key : norm.keys) left.erase(key);
  }
  if (left.empty()) return;
  found.coverage.notes.push_back(
      fmt::format("no clip covers {}, such as {}; only a reference can tell whether one should",
                  counted(left.size(), "gradient"), *left.begin()));
}

// What a pass has ruled out beside its stages, and what the capture gave no means to.
Strings describe_other_checks(const capture::Capture& capture) {
  const auto step = capture.step(capture.steps().front());
  const bool has_moves =
      !step->keys(Kind::param).empty() && (!step->keys(Kind::updated).empty() || capture.steps().size() > 1);
  Strings ruled_out{"disagreeing replicas of weights or gradients", "NaNs"}, open;
  (step->keys(Kind::input).empty() ? open : ruled_out).emplace_back("data ranks with the same rows");
  (has_moves && step->first().optimizers.is_array() ? ruled_out : open)
      .emplace_back("weights that should have moved and did not");
  (step->first().collectives || step->ranks() == 1 ? ruled_out : open)
      .emplace_back("repeated or mismatched collectives");
  Strings notes{"there are no " + in_words(ruled_out, "or", ruled_out.size())};
  if (!open.empty()) notes.push_back("the capture holds too little to show " + in_words(open, "or"));
  return notes;
}

// Gradients are what a verdict is about, where a step has any.
bool ignores_all(const Step& step, const Overrides& overrides) {
  const Strings keys = step.keys(Kind::grad).empty() ? step.keys() : step.keys(Kind::grad);
  return std::ranges::all_of(keys, [&](const std::string& key) { return overrides.ignores(key); });
}

// A stage counts as checked only if any real fault in it would have shown.
void cover(const Step& step, Alone& found) {
  Coverage& coverage = found.coverage;
  for (Stage stage : kAllStages) coverage.unchecked[stage] = "only a reference can check it";
  const auto logged = [](const NormAudit& norm) { return !norm.logged.empty(); };
  const bool applied = !found.clipping.clipped.empty() && std::ranges::any_of(found.clipping.norms, &NormAudit::bites);
  coverage.unchecked.erase(Stage::clipping);
  const bool unexplained = step.first().clips.empty() && !failing(found.clipping.clipped).empty();
  if (unexplained || (!applied && std::ranges::none_of(found.clipping.norms, logged)))
    coverage.unchecked[Stage::clipping] = why_no_clip(step, found);
  coverage.scale_unchecked =
      found.balance.unchecked.empty() && found.findings.empty() ? describe_factor(step, found.balance) : "";
  pass_on_warnings(step, "run", coverage.notes);
  note_unclipped(step, found);

  Strings idle;
  for (const std::string& weight : step.keys(Kind::param)) {
    const std::string key = sibling(Kind::grad, weight);
    if (!step.pieces(key).empty() && !step.has(key) && step.contributions(key).empty()) idle.push_back(key);
  }
  if (idle.empty() || !found.balance.unchecked.empty()) return;
  coverage.notes.push_back(
      fmt::format("the backward pass did not reach {}, such as {}; only a reference can tell whether it should",
                  counted(idle.size(), "trained parameter"), capture::name_in(idle[0])));
}

}  // namespace

Judgement judge_alone(const capture::Capture& capture, const std::vector<Override>& overrides) {
  const Overrides given = check_overrides({&capture}, overrides);
  Judgement result{.overrides = given.list()};
  Summary summary(result);
  std::shared_ptr<const Step> previous;
  std::string unbalanced;  // why a step with contributions has no balance
  bool looked = false;
  for (Index number : capture.steps()) {
    const auto step = capture.step(number);
    if (std::string doubt = misread_axis(*step); !doubt.empty()) {
      result.reason = std::move(doubt);
      break;
    }
    const auto next = capture.has(number + 1) && step->keys(Kind::updated).empty() ? capture.step(number + 1) : nullptr;
    Alone found = check_alone(*step, {previous.get(), next.get()}, given);
    cover(*step, found);
    looked = looked || !ignores_all(*step, given);
    result.findings = found.findings;
    summary.add(*step, found.balance, found.clipping, found.coverage);
    if (result.reason.empty()) result.reason = aborted(*step);
    // A writer that knows nothing of the balance claims none.
    const bool expected = step->first().contributions || step->first().left_out.contains("contributions");
    if (expected && unbalanced.empty()) unbalanced = found.balance.unchecked;
    // Later steps only inherit what went wrong.
    if (!result.findings.empty()) break;
    previous = step;
  }
  summary.finish();
  if (capture.steps().empty()) result.reason = "the capture has no step";
  if (result.reason.empty() && !result.power && !unbalanced.empty())
    result.reason = "no step has a balance: " + unbalanced;
  if (result.reason.empty() && !looked)
    result.reason = overrides.empty() ? "the capture has no tensor" : "--ignore leaves no gradient to check";
  if (result.reason.empty() && result.power) result.reason = cut_short(capture);
  if (result.reason.empty() && result.power) result.reason = idle_optimizer(capture, given);
  result.verdict = !result.findings.empty() ? Verdict::fail
                   : result.reason.empty()  ? Verdict::pass
                                            : Verdict::inconclusive;
  if (result.verdict == Verdict::fail) result.reason.clear();
  if (result.verdict != Verdict::pass) result.power.reset();
  for (const std::string& text : result.verdict == Verdict::pass ? describe_other_checks(capture) : Strings{})
    summary.note(text);
  return result;
}

}  // namespace gradparity::diagnose
