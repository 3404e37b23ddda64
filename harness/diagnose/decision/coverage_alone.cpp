// What a step shows, and leaves open, with no reference.

#include <algorithm>
#include <fmt/ranges.h>

#include "harness/core/text.h"
#include "harness/diagnose/decision/coverage.h"
#include "harness/diagnose/rules/rule.h"

namespace gradparity::diagnose::decision {
namespace {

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

// Empty if it is checked.
std::string why_clip_unchecked(const Step& step, const ClipAudit& audit) {
  if (!step.skipped().empty() && audit.norms.empty()) return "a loss scaler skipped the step";
  if (step.first().clips.empty() && !failing(audit.clipped).empty())
    return "the gradients were changed by a clip with no known threshold";
  const bool logged = std::ranges::any_of(audit.norms, [](const NormAudit& norm) { return !norm.logged.empty(); });
  const bool applied = !audit.clipped.empty() && std::ranges::any_of(audit.norms, &NormAudit::takes_effect);
  return logged || applied ? "" : "no gradient norm was logged, and no gradient was clipped";
}

void note_unclipped(const Step& step, const ClipAudit& audit, Strings& notes) {
  if (step.first().clips.empty() || audit.norms.empty()) return;
  std::set<std::string> left(step.keys(Kind::grad).begin(), step.keys(Kind::grad).end());
  for (const NormAudit& norm : audit.norms) {
    for (const std::string& key : norm.keys) left.erase(key);
  }
  if (left.empty()) return;
  notes.push_back(fmt::format("no clip covers {}, such as {}; only a reference can tell whether one should",
                              counted(left.size(), "gradient"), *left.begin()));
}

void note_unreached(const Step& step, Strings& notes) {
  Strings unreached;
  for (const std::string& weight : step.keys(Kind::param)) {
    const std::string key = sibling(Kind::grad, weight);
    if (!step.pieces(key).empty() && !step.has(key) && step.contributions(key).empty()) unreached.push_back(key);
  }
  if (unreached.empty()) return;
  notes.push_back(
      fmt::format("the backward pass did not reach {}, such as {}; only a reference can tell whether it should",
                  counted(unreached.size(), "trained parameter"), capture::name_in(unreached[0])));
}

}  // namespace

Coverage coverage_alone(const Evidence& evidence, const std::vector<Finding>& findings) {
  const Step& step = evidence.candidate();
  Coverage coverage;
  for (const Finding& finding : rules::own::findings_for(evidence.replicas.harmless, step)) {
    coverage.notes.push_back(fmt::format("{}, such as {}; that is expected of per-rank statistics, such as BatchNorm's",
                                         finding.message, finding.tensors[0]));
  }
  for (Stage stage : kComparedStages) {
    if (stage != Stage::clipping) coverage.unchecked[stage] = "only a reference can check it";
  }
  if (!findings.empty() && findings[0].stage.known() < Stage::clipping) {
    coverage.set_aside.insert(Stage::clipping);
    coverage.unchecked[Stage::clipping] = "an earlier stage failed";
  } else {
    if (std::string why = why_clip_unchecked(step, evidence.clipping.audit); !why.empty())
      coverage.unchecked[Stage::clipping] = std::move(why);
    note_unclipped(step, evidence.clipping.audit, coverage.notes);
  }
  pass_on_warnings(step, "run", coverage.notes);
  if (!evidence.balance.unchecked.empty()) return coverage;
  if (findings.empty()) coverage.scale_unchecked = describe_factor(step, evidence.balance);
  note_unreached(step, coverage.notes);
  return coverage;
}

Strings describe_other_checks(const Step& first, bool has_later_steps) {
  const bool has_updates = !first.keys(Kind::param).empty() && (!first.keys(Kind::updated).empty() || has_later_steps);
  Strings ruled_out{"disagreeing replicas of weights or gradients", "NaNs"}, open;
  (first.keys(Kind::input).empty() ? open : ruled_out).emplace_back("data ranks with the same batch");
  (has_updates && first.first().optimizers.is_array() ? ruled_out : open)
      .emplace_back("weights that should have moved and did not");
  (first.first().collectives || first.ranks() == 1 ? ruled_out : open)
      .emplace_back("repeated or mismatched collectives");
  Strings notes{fmt::format("none of these was found: {}", fmt::join(ruled_out, "; "))};
  if (!open.empty()) notes.push_back("the capture holds too little to show " + in_words(open, "or"));
  return notes;
}

}  // namespace gradparity::diagnose::decision
