// The candidate's optimizers lack parameters that the reference's hold. This shows where the moves cannot, as under a
// learning rate of zero.

#include "harness/core/patterns.h"
#include "harness/diagnose/rules/rule.h"

namespace gradparity::diagnose::rules {
namespace {

// The parameters that a step's optimizers list, on any rank.
class Held {
 public:
  explicit Held(const Step& step) {
    for (const capture::Record& record : step.records()) {
      if (!record.optimizers.is_array()) continue;
      for (const Json& optimizer : record.optimizers) add(optimizer);
    }
  }

  // An optimizer that holds other tensors may train the parameters through copies of them.
  bool known() const { return !others_ && !names_.empty(); }
  bool has(const std::string& name) const { return names_.matches(name); }

 private:
  void add(const Json& optimizer) {
    const auto listed = optimizer.find("parameters");
    others_ = others_ || listed == optimizer.end() || !listed->is_array() || optimizer.contains("others");
    if (others_) return;
    for (const Json& name : *listed) {
      if (name.is_string()) names_.add(name);
    }
  }

  PatternIndex names_;
  bool others_ = false;
};

}  // namespace

Answer not_in_optimizer(const Question& asked) {
  const Evidence& evidence = asked.evidence;
  const Held own(evidence.candidate()), expected(evidence.reference());
  if (!own.known() || !expected.known() || evidence.aborted()) return std::nullopt;
  std::set<std::string> seen_to_move;
  for (const Comparison* update : asked.tensors) {
    if (!update->negligible()) seen_to_move.insert(update->key);
  }
  Finding finding{.cause = "not_updated"};
  for (const std::string& gradient : evidence.reference().keys(Kind::grad)) {
    const std::string name = capture::name_in(gradient), key = key_of(Kind::updated, name);
    const bool lacking = expected.has(name) && !own.has(name);
    if (lacking && !seen_to_move.contains(key) && !evidence.overrides.ignores(key)) finding.tensors.push_back(key);
  }
  if (finding.tensors.empty()) return std::nullopt;
  finding.message = with_verb(finding.tensors.size(), "parameter", "is", "are") + " in no optimizer";
  finding.notes.emplace_back("the reference's optimizers hold them; this step's moves could not show it");
  return finding;
}

}  // namespace gradparity::diagnose::rules
