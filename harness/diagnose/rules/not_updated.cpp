// The gradients are right, but weights stay as they were, while the reference's are updated.

#include <algorithm>
#include <set>

#include "harness/diagnose/evidence/optimizers.h"
#include "harness/diagnose/rules/rule.h"

namespace gradparity::diagnose::rules {
namespace {

// The ranks whose part stayed as it was although the reference's moved.
std::set<int> still_ranks(const Evidence& evidence, const Comparison& update) {
  const std::string key = sibling(Kind::param, update.key);
  const Shape& shape = update.tensor->shape();
  const auto before = whole_values(&evidence.candidate(), key, shape),
             expected = whole_values(&evidence.reference(), key, shape);
  const auto expected_moves = compare::moments_by_rank(*update.tensor, *expected, &update.reference);
  const auto moves = compare::moments_by_rank(*update.tensor, *before);
  std::set<int> ranks;
  for (const auto& [rank, move] : moves) {
    if (move.dd == 0 && expected_moves.at(rank).dd > 0) ranks.insert(rank);
  }
  // Sketches only guess which part of the reference moved, and an embedding's may have had no token.
  const auto gradient = whole_values(&evidence.candidate(), sibling(Kind::grad, key), shape);
  if (!update.tensor->sketched() || ranks.size() == moves.size() || !gradient) return ranks;
  for (const auto& [rank, norm] : gradient->terms[0].tensor->stored_norms(2)) {
    if (norm == 0) ranks.erase(rank);
  }
  return ranks;
}

}  // namespace

Answer not_updated(const Question& asked) {
  const Evidence& evidence = asked.evidence;
  Finding finding{.cause = Cause::not_updated};
  std::set<int> ranks;
  for (const Comparison* update : asked.suspects) {
    std::set<int> still = still_ranks(evidence, *update);
    if (!still.empty()) finding.tensors.push_back(update->key);
    ranks.merge(still);
  }
  const auto skipped = evidence.candidate().skipped();
  const bool some_skipped = !skipped.empty() && !evidence.skipped();
  if (finding.tensors.empty() && !some_skipped) return std::nullopt;
  if (finding.tensors.empty()) ranks.insert(skipped.begin(), skipped.end());
  finding.message = finding.tensors.empty() ? "the update was skipped"
                                            : counted(finding.tensors.size(), "parameter") + " did not move";
  finding.message += place_on(ranks, evidence.candidate(), finding);
  const auto waits = [&](const std::string& key) {
    return evidence.candidate().was_not_stepped(capture::name_in(key));
  };
  if (!finding.tensors.empty() && std::ranges::all_of(finding.tensors, waits)) {
    finding.notes.emplace_back("another optimizer took this step and theirs did not, as it does in the reference");
    finding.help = "step every optimizer, in the same turns as the reference";
    return finding;
  }
  if (const Strings settings = differing_settings(evidence.reference(), evidence.candidate(), finding.tensors);
      !settings.empty()) {
    finding.notes = settings;
    finding.help = "give both runs the same settings, and step their schedules alike";
  }
  finding.notes.push_back(some_skipped ? skipped_alone(skipped, "step")
                                       : "their gradients match, and the reference's weights moved");
  return finding;
}

// The candidate's optimizers lack parameters that the reference's hold. This shows where the updates cannot, as under a
// learning rate of zero.
Answer not_in_optimizer(const Question& asked) {
  const Evidence& evidence = asked.evidence;
  const Optimizers own(evidence.candidate()), expected(evidence.reference());
  if (!own.all_named() || !expected.all_named() || evidence.aborted()) return std::nullopt;
  std::set<std::string> seen_to_move;
  for (const Comparison* update : asked.tensors) {
    if (!update->negligible()) seen_to_move.insert(update->key);
  }
  Finding finding{.cause = Cause::not_updated};
  for (const std::string& gradient : evidence.reference().keys(Kind::grad)) {
    const std::string name = capture::name_in(gradient), key = key_of(Kind::updated, name);
    const bool lacking = expected.group_of(name) != nullptr && own.group_of(name) == nullptr;
    if (lacking && !seen_to_move.contains(key) && !evidence.overrides.ignores(key)) finding.tensors.push_back(key);
  }
  if (finding.tensors.empty()) return std::nullopt;
  finding.message = with_verb(finding.tensors.size(), "parameter", "is", "are") + " in no optimizer";
  finding.notes.emplace_back("the reference's optimizers hold them; this step's updates could not show it");
  return finding;
}

}  // namespace gradparity::diagnose::rules
