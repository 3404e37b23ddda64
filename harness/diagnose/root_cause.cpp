#include "harness/diagnose/root_cause.h"

#include <algorithm>

#include "harness/diagnose/causes.h"
#include "harness/diagnose/ledger.h"
#include "harness/diagnose/rules.h"

namespace gradparity::diagnose {
namespace {

using rules::Answer;
using Findings = std::vector<Finding>;

bool names(const Finding& finding, const std::string& key) { return std::ranges::count(finding.tensors, key) > 0; }

Suspects first_of(const Comparisons& stage) {
  Suspects suspects = failing(stage);
  suspects.resize(std::min<std::size_t>(suspects.size(), 1));
  return suspects;
}

class Inquiry {
 public:
  explicit Inquiry(const Evidence& evidence) : e_(evidence) {}

  Findings run() {
    const Step& step = e_.candidate();
    const bool stopped = !step.aborted().empty();
    // What an aborted step lacks, it never got to.
    const auto whole = [](const Comparison& tensor) { return tensor.view.complete(); };
    const bool reached_gradients = !stopped || (!e_.gradients.empty() && std::ranges::all_of(e_.gradients, whole));
    if (!stopped && take("structure", rules::structure(e_))) return found_;
    if (state() || take("data", rules::data_mismatch(e_)) || take("backward", rules::collective_mismatch(step)))
      return found_;
    if (forward() || !reached_gradients || gradients(stopped) || clipping()) return found_;
    update();
    return found_;
  }

 private:
  bool take(const std::string& stage, Answer answer) {
    if (answer) found_.push_back(complete(std::move(*answer), e_.candidate(), stage));
    return answer.has_value();
  }

  bool cast_or_overflow(const std::string& stage, const Comparisons& tensors, const Suspects& suspects) {
    return take(stage, rules::cast_mismatch(e_, tensors)) || take(stage, rules::non_finite(e_, suspects));
  }

  bool state() {
    const Suspects suspects = failing(e_.state);
    return cast_or_overflow("state", e_.state, suspects) || take("state", rules::initial_state(e_, suspects)) ||
           take("state", rules::unexplained(e_, suspects));
  }

  // Only the first module that differs can show a cause; the later ones inherit it.
  bool forward() {
    const Suspects first = first_of(e_.forward);
    return cast_or_overflow("forward", e_.forward, first) || take("forward", rules::missing_sync(e_, first)) ||
           take("forward", rules::forward_divergence(e_, first));
  }

  bool backward() {
    const Suspects first = first_of(e_.backward);
    return take("backward", rules::missing_sync(e_, first)) || take("backward", rules::backward_divergence(e_, first));
  }

  // The loss, the backward pass and the gradients are read together, as one cause can show in all three.
  bool gradients(bool stopped) {
    const Suspects loss = e_.loss.differs() ? Suspects{&*e_.loss.loss} : Suspects{};
    Suspects rest = failing(e_.gradients);
    if (take("loss", rules::non_finite(e_, loss)) || cast_or_overflow("backward", e_.backward, first_of(e_.backward)) ||
        cast_or_overflow("gradients", e_.gradients, rest)) {
      return true;
    }
    const Suspects differing = rest;
    Findings named = name_gradients(rest, stopped);
    // Lost, unsynced and mixed gradients are plain to see, and spoil those computed from them. A few that happen to
    // be in proportion among many that are not prove little.
    const bool plain = !named.empty() && named[0].cause != "wrong_scale" && named[0].cause != "stale_gradient";
    const bool settled = !named.empty() && (rest.empty() || plain);
    if (!settled && take("loss", rules::loss_weighting(e_, differing))) return true;

    const bool loss_named = std::ranges::any_of(named, [](const Finding& finding) { return names(finding, "loss"); });
    const bool loss_first = !loss.empty() && !loss_named && (named.empty() || !rest.empty());
    if (loss_first) return take("loss", rules::unexplained(e_, loss));
    if (!settled && backward()) return true;
    if (!settled && 2 * rest.size() > differing.size()) return take("gradients", rules::unexplained(e_, differing));
    for (Finding& finding : named) take("gradients", std::move(finding));
    if (!settled) take("gradients", rules::unexplained(e_, rest));
    if (!loss_named) take("loss", rules::unexplained(e_, loss));
    return !found_.empty();
  }

  // Asks each rule about what the ones before it left. Two are asked again, for a second axis or a second factor.
  Findings name_gradients(Suspects& rest, bool stopped) const {
    Findings named;
    const auto ask = [&](Answer (*rule)(const Evidence&, const Suspects&)) {
      Answer finding = rest.empty() && !named.empty() ? std::nullopt : rule(e_, rest);
      if (!finding) return false;
      const auto explained =
          std::erase_if(rest, [&](const Comparison* tensor) { return names(*finding, tensor->key); });
      named.push_back(std::move(*finding));
      return explained > 0;
    };
    if (!stopped && !(e_.excused && e_.gradients.empty())) ask(rules::missing_gradient);
    ask(rules::double_reduction);
    if (ask(rules::missing_sync)) ask(rules::missing_sync);
    ask(rules::stale_gradient);
    if (ask(rules::wrong_scale)) ask(rules::wrong_scale);
    return named;
  }

  bool clipping() {
    const Suspects suspects = failing(e_.clipping.clipped);
    for (const NormAudit& norm : e_.clipping.norms) {
      const std::string& key = norm.clip.norm_key;
      if (!norm.ok() && take("clipping", rules::non_finite_in(key, TensorView(e_.candidate(), key), nullptr)))
        return true;
    }
    return cast_or_overflow("clipping", e_.clipping.clipped, suspects) ||
           take("clipping", rules::wrong_clip_norm(e_.candidate(), e_.clipping)) ||
           take("clipping", rules::unexplained(e_, suspects));
  }

  void update() {
    Suspects rest = failing(e_.updates);
    if (cast_or_overflow("update", e_.updates, rest)) return;
    if (take("update", rules::not_updated(e_, rest))) {
      std::erase_if(rest, [&](const Comparison* tensor) { return names(found_[0], tensor->key); });
    }
    take("update", rules::wrong_update(e_, rest));
  }

  const Evidence& e_;
  Findings found_;
};

}  // namespace

Finding complete(Finding finding, const Step& step, const std::string& stage) {
  finding.step = step.number();
  finding.stage = stage;
  if (finding.help.empty()) finding.help = cause_named(finding.cause).help;
  if (finding.collectives.empty() && !finding.tensors.empty())
    finding.collectives = witnesses_of(step, finding.tensors[0]);
  return finding;
}

std::vector<Finding> find_causes(const Evidence& evidence) { return Inquiry(evidence).run(); }

}  // namespace gradparity::diagnose
