// The verdict on a capture that has no reference.

#include <algorithm>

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

// A stage counts as checked only if any real fault in it would have shown.
void cover(const Step& step, Alone& found) {
  Coverage& coverage = found.coverage;
  for (Stage stage : kAllStages) coverage.unchecked[stage] = "only a reference can check it";
  const auto logged = [](const NormAudit& norm) { return !norm.logged.empty(); };
  const bool applied = !found.clipping.clipped.empty() && std::ranges::any_of(found.clipping.norms, &NormAudit::bites);
  coverage.unchecked.erase(Stage::clipping);
  if (!applied && std::ranges::none_of(found.clipping.norms, logged)) {
    coverage.unchecked[Stage::clipping] = !found.findings.empty()   ? "an earlier stage failed"
                                          : !step.skipped().empty() ? "a loss scaler skipped the step"
                                                                    : "the run logged no norm, and no clip bit";
  }
  coverage.scale_unchecked =
      found.balance.unchecked.empty() && found.findings.empty() ? describe_factor(step, found.balance) : "";
  pass_on_warnings(step, "run", coverage.notes);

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
  for (Index number : capture.steps()) {
    const auto step = capture.step(number);
    const auto next = capture.has(number + 1) && step->keys(Kind::updated).empty() ? capture.step(number + 1) : nullptr;
    Alone found = check_alone(*step, {previous.get(), next.get()}, given);
    cover(*step, found);
    result.findings = found.findings;
    summary.add(*step, found.balance, found.clipping, found.coverage);
    if (result.reason.empty()) result.reason = aborted(*step);
    if (step->first().contributions && unbalanced.empty()) unbalanced = found.balance.unchecked;
    // Later steps only inherit what went wrong.
    if (!result.findings.empty()) break;
    previous = step;
  }
  summary.finish();
  if (result.reason.empty() && !result.power && !unbalanced.empty())
    result.reason = "no step has a balance: " + unbalanced;
  if (result.reason.empty() && result.power) result.reason = cut_short(capture);
  result.verdict = !result.findings.empty() ? Verdict::fail
                   : result.reason.empty()  ? Verdict::pass
                                            : Verdict::inconclusive;
  if (result.verdict == Verdict::fail) result.reason.clear();
  if (result.verdict != Verdict::pass) result.power.reset();
  if (result.verdict == Verdict::pass) {
    summary.note(
        "there are no disagreeing replicas, data ranks with the same rows, weights that a step should have moved and "
        "did not, "
        "second reduction, mismatched collective or NaN");
  }
  return result;
}

}  // namespace gradparity::diagnose
