// A weight has a gradient, and stayed as it was although its optimizer's step would have shown.

#include "harness/compare/viewed_tensor.h"
#include "harness/diagnose/evidence/optimizers.h"
#include "harness/diagnose/rules/rule.h"

namespace gradparity::diagnose::rules::own {
namespace {

struct Unmoved {
  std::string key;
  const ParameterGroup* group = nullptr;
  bool moved = false;   // on some rank
  std::set<int> ranks;  // on which it should have, and did not
};

// The least by which an optimizer moves the element with the largest gradient.
double least_update(const ParameterGroup& group, double gradient) {
  return group.lr * (group.adaptive ? gradient / (gradient + *group.adaptive) : gradient);
}

// A parameter that no group names may be trained through other tensors, as slowly as the slowest of those.
const ParameterGroup* group_for(const Optimizers& optimizers, const std::string& name) {
  const ParameterGroup* found = optimizers.group_of(name);
  if (found != nullptr) return found;
  for (const ParameterGroup& group : optimizers.groups()) {
    if (group.has_others && (found == nullptr || group.lr < found->lr)) found = &group;
  }
  return found;
}

Unmoved find_unmoved(const Step& step, const Step* later, Kind after_kind, const std::string& key,
                     const Optimizers& optimizers) {
  Unmoved weight{sibling(Kind::updated, key), group_for(optimizers, capture::name_in(key))};
  const Shape& shape = step.shape(key);
  const TensorPtr before = whole_tensor(&step, sibling(Kind::param, key), shape),
                  after = whole_tensor(later, sibling(after_kind, key), shape);
  if (!before || !after || !compare::comparable(*before, *after) ||
      (weight.group == nullptr && !optimizers.all_named()))
    return weight;
  // A sketch's sums are exact, and so show an update that its buckets and samples miss.
  const std::map<int, double> old_sums = before->stored_norms(1), new_sums = after->stored_norms(1);
  std::set<int> still;
  for (const auto& [rank, sum] : old_sums) {
    if (new_sums.contains(rank) && new_sums.at(rank) == sum) still.insert(rank);
  }
  if (!still.empty()) {
    for (const auto& [rank, move] : compare::moments_by_rank(*after, before->copy())) {
      if (move.dd > 0 && !after->sketched()) still.erase(rank);
    }
  }
  weight.moved = still.size() < old_sums.size();
  if (still.empty()) return weight;
  const std::string clipped = sibling(Kind::clipped, key);
  const std::map<int, double> gradients =
                                  compare::tensor_of(step, step.has(clipped) ? clipped : key)->stored_norms(HUGE_VAL),
                              weights = before->stored_norms(HUGE_VAL);
  const double roundoff = unit_roundoff(step.dtype(sibling(Kind::param, key)));
  for (int rank : still) {
    const double gradient = gradients.contains(rank) ? gradients.at(rank) : 0;
    if (!(gradient > 0) || !std::isfinite(gradient)) continue;
    if (weight.group == nullptr ||
        least_update(*weight.group, gradient) > margin::kVisibleUpdate * roundoff * weights.at(rank))
      weight.ranks.insert(rank);
  }
  return weight;
}

// Others may sit a step out, to gather statistics or gradients.
bool always_steps(const ParameterGroup& group) { return matches_any({"*adam*", "*sgd*"}, squeeze(group.optimizer)); }

}  // namespace

Answer unmoved_weights(const Question& asked) {
  const Step &step = asked.step(), *next = asked.evidence.next.get();
  if (!step.has_stepped()) return std::nullopt;
  const Optimizers optimizers(step);
  const bool has_updates = !step.keys(Kind::updated).empty();
  Strings keys = step.keys(Kind::grad);
  // Where optimizers take turns, the recorder keeps only the contributions of the one that stepped.
  std::erase_if(keys, [&](const std::string& key) {
    return asked.evidence.overrides.ignores(sibling(Kind::updated, key)) ||
           (step.first().contributions && step.contributions(key).empty());
  });
  std::vector<Unmoved> results(keys.size());
  parallel_for(keys.size(), [&](std::size_t i) {
    results[i] =
        find_unmoved(step, has_updates ? &step : next, has_updates ? Kind::updated : Kind::param, keys[i], optimizers);
  });
  std::set<const ParameterGroup*> stepped;
  for (const Unmoved& weight : results) {
    if (weight.moved) stepped.insert(weight.group);
  }
  Finding finding{.cause = Cause::not_updated};
  std::set<int> ranks;
  std::size_t unheld = 0;
  for (Unmoved& weight : results) {
    if (weight.ranks.empty() ||
        (weight.group != nullptr && !stepped.contains(weight.group) && !always_steps(*weight.group)))
      continue;
    finding.tensors.push_back(weight.key);
    ranks.merge(weight.ranks);
    unheld += optimizers.group_of(capture::name_in(weight.key)) == nullptr ? 1 : 0;
  }
  if (finding.tensors.empty()) return std::nullopt;
  finding.message = counted(finding.tensors.size(), "parameter") + " did not move" + place_on(ranks, step, finding);
  finding.notes.emplace_back("each has a gradient");
  if (unheld > 0)
    finding.notes.push_back(with_verb(unheld, "parameter", "is", "are") +
                            " in no optimizer; if that is intended, freeze or --ignore them");
  if (const auto skipped = step.skipped(); !skipped.empty()) {
    finding.notes.push_back(skipped_alone(skipped, "step"));
  }
  return finding;
}

}  // namespace gradparity::diagnose::rules::own
