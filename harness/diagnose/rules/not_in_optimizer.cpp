// The candidate's optimizers lack parameters that the reference's hold. This shows where the moves cannot, as under a
// learning rate of zero.

#include "harness/diagnose/evidence/optimizers.h"
#include "harness/diagnose/rules/rule.h"

namespace gradparity::diagnose::rules {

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
