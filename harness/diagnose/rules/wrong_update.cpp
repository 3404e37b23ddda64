// The gradients are right, but the weights move differently.

#include <algorithm>

#include "harness/diagnose/evidence/optimizers.h"
#include "harness/diagnose/evidence/terms.h"
#include "harness/diagnose/rules/rule.h"

namespace gradparity::diagnose::rules {
namespace {

// The axes over which every suspect is cut into shards.
AxisNames cutting_axes(const Step& step, const Selection& suspects) {
  AxisNames axes = step.axes();
  std::erase_if(axes, [&](const std::string& axis) {
    return std::ranges::any_of(
        suspects, [&](const Comparison* update) { return !is_cut(step, sibling(Kind::param, update->key), axis); });
  });
  return axes;
}

// What the captures show of the reason, most specific first.
void explain(const Evidence& evidence, const Selection& suspects, Finding& finding) {
  const Step &reference = evidence.reference(), &candidate = evidence.candidate();
  const auto all = [&](const auto& test) {
    return std::ranges::all_of(suspects, [&](const Comparison* update) { return test(capture::name_in(update->key)); });
  };
  const std::string moved = counted(suspects.size(), "parameter") + " moved";
  if (all([&](const std::string& name) { return reference.was_not_stepped(name); })) {
    finding.message = moved + " in a step in which the reference does not step their optimizer";
    finding.help = "check that the optimizers take their turns alike in both runs";
    return;
  }
  if (all([&](const std::string& name) {
        return candidate.has(key_of(Kind::grad, name)) && !reference.has(key_of(Kind::grad, name));
      })) {
    finding.message = moved + " from a gradient of zeros, where the reference has none";
    finding.help = "leave an unused parameter's gradient None, or weight decay and momentum will move it";
    return;
  }
  if (const Strings settings = differing_settings(reference, candidate, finding.tensors); !settings.empty()) {
    finding.message += ": " + settings[0];
    finding.notes.insert(finding.notes.end(), settings.begin() + 1, settings.end());
    finding.help =
        "give both runs the same settings; check what scales a rate by the ranks, and how often a schedule steps";
    return;
  }
  const std::string gradient = sibling(Kind::grad, suspects[0]->key);
  if (candidate.has(gradient)) {
    for (const auto& [axis, how] : candidate.pieces(gradient).front().entry->partial) {
      if (std::ranges::count(candidate.axes(Role::data), axis) == 0) continue;
      finding.message += fmt::format(" once they are {} over {}, which is left to the optimizer",
                                     how == capture::Partial::avg ? "averaged" : "summed", axis);
      finding.axis = axis;
      finding.help = "check the reduction inside the optimizer's step, and what it divides by";
      return;
    }
  }
  const Optimizers own(candidate), theirs(reference);
  const std::string name = capture::name_in(suspects[0]->key);
  if (own.group_of(name) == nullptr || theirs.group_of(name) == nullptr) return;
  if (const std::string &a = own.group_of(name)->optimizer, &b = theirs.group_of(name)->optimizer; a != b) {
    finding.notes.push_back(fmt::format("their optimizer is {}, and {} in the reference", a, b));
    return;
  }
  finding.notes.emplace_back("both runs have the same optimizer and settings for them");
  // An update that is one multiple of the reference's everywhere has nothing to do with the shards.
  const Comparison& worst = worst_of(suspects);
  const double along = worst.direct.fit(),
               across = worst.distance * worst.distance - std::pow(along - 1, 2) * worst.direct.bb;
  const AxisNames axes = cutting_axes(candidate, suspects);
  if (axes.empty() || finding.axis || !(across > worst.allowed * worst.allowed)) return;
  finding.axis = axes[0];
  finding.notes.push_back(fmt::format(
      "each is sharded over {}, as if a step that needs the whole tensor were taken shard by shard", name_axes(axes)));
}

}  // namespace

Answer wrong_update(const Question& asked) {
  const Evidence& evidence = asked.evidence;
  const Selection& suspects = asked.suspects;
  if (suspects.empty()) return std::nullopt;
  const Comparison& worst = worst_of(suspects);
  Finding finding{.cause = Cause::wrong_update,
                  .tensors = keys_of(suspects),
                  .rank = lone_rank(suspects, evidence.candidate()),
                  .evidence = {{"error", worst.error()}, {"bound", worst.bound()}}};
  finding.message = counted(suspects.size(), "parameter") + " moved differently, from gradients that match";
  if (worst.distance > worst.allowed) {
    finding.notes.push_back(
        fmt::format("{}; in the direction of the reference's update, it is {:.4g} times that update",
                    name_furthest(worst), worst.direct.fit()));
  } else if (!worst.failing_ranks().empty()) {
    finding.notes.push_back(name_furthest(worst));
  } else {
    finding.notes.push_back(fmt::format("an element of {} moved far further than any of the reference's", worst.key));
  }
  if (const AxisNames axes = disagreeing_axes(*worst.tensor, evidence.candidate(), worst.allowed); !axes.empty()) {
    finding.axis = axes[0];
    finding.notes.push_back(fmt::format("the replicas of {} have come apart", name_axes(axes)));
  }
  explain(evidence, suspects, finding);
  return finding;
}

}  // namespace gradparity::diagnose::rules
