// The gradient is this step's plus the previous step's.

#include <algorithm>

#include "harness/diagnose/rules/rule.h"

namespace gradparity::diagnose::rules {
namespace {

// A step holds no gradients of an optimizer that did not take it, so only the balance can show that they stayed.
Answer left_by_another_turn(const Evidence& evidence, const Selection& suspects, const Step& previous) {
  const auto waited = [&](const Comparison* tensor) { return previous.was_not_stepped(capture::name_in(tensor->key)); };
  if (!std::ranges::all_of(suspects, waited)) return std::nullopt;
  const auto holds_more = [](const Balance& balance, const std::string& key) {
    const auto check = std::ranges::find(balance.checks, key, &SumCheck::key);
    return check != balance.checks.end() && check->holds_more();
  };
  const auto is_stale = [&](const Comparison* tensor) {
    return tensor->replicas_agree() && holds_more(evidence.balances.candidate, tensor->key) &&
           !holds_more(evidence.balances.reference, tensor->key);
  };
  if (!std::ranges::all_of(suspects, is_stale)) return std::nullopt;
  Finding finding{.cause = Cause::stale_gradient, .tensors = keys_of(suspects)};
  finding.message =
      with_verb(suspects.size(), "gradient", "holds", "hold") + " more than this step's backward passes gave";
  finding.notes = {
      fmt::format("another optimizer took step {}, whose backward pass may have reached them too", previous.number())};
  finding.help = "an optimizer clears only its own gradients; clear these just before their own backward pass";
  return finding;
}

}  // namespace

Answer stale_gradient(const Question& asked) {
  const Selection& suspects = asked.suspects;
  const Step* previous = asked.previous();
  if (previous == nullptr || suspects.empty()) return std::nullopt;
  // What stays behind was usually clipped in place. A capture without clipped/ still gives the coefficient.
  const ClipAudit clips =
      !previous->keys(Kind::clipped).empty() ? ClipAudit{} : audit_clipping(*previous, previous->first().clips, {}, {});
  std::vector<double> factors{1};
  for (const NormAudit& norm : clips.norms) factors.push_back(norm.coefficient);
  // A wrapper that sums its replicas adds what each of them kept.
  for (std::size_t i = 0, count = factors.size(); i < count; ++i)
    factors.push_back(factors[i] * previous->mesh().size(&Axis::splits_tokens));

  const auto stale = [&](const Comparison* tensor) {
    for (Kind kind : {Kind::clipped, Kind::grad}) {
      const auto old = whole_values(previous, sibling(kind, tensor->key), tensor->tensor->shape());
      for (double factor : old ? factors : std::vector<double>{}) {
        const double growth = 1 + factor * compare::moments(*old, {}).norm() / tensor->observed.size;
        if (tensor->explained_by(tensor->baseline() + *old * factor, growth)) return true;
      }
    }
    return false;
  };
  Finding finding{.cause = Cause::stale_gradient};
  for (const Comparison* tensor : suspects) {
    if (stale(tensor)) finding.tensors.push_back(tensor->key);
  }
  if (finding.tensors.empty()) return left_by_another_turn(asked.evidence, suspects, *previous);
  finding.message = with_verb(finding.tensors.size(), "gradient", "still holds", "still hold") + " the previous step's";
  finding.notes.push_back(
      fmt::format("each matches the reference's plus what step {} left behind", previous->number()));
  return finding;
}

}  // namespace gradparity::diagnose::rules
