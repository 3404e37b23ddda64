#include "harness/diagnose/decision/coverage.h"

#include <algorithm>
#include <fmt/format.h>
#include <span>

#include "harness/core/text.h"
#include "harness/diagnose/decision/power.h"
#include "harness/diagnose/evidence/optimizers.h"
#include "harness/diagnose/evidence/parts.h"

namespace gradparity::diagnose::decision {
namespace {

void set_aside(Coverage& coverage, Stage stage, std::string why) {
  coverage.set_aside.insert(stage);
  coverage.unchecked[stage] = std::move(why);
}

// The launcher chooses what to record, so its user cannot follow the `usual` advice.
std::string why_unrecorded(const Step& candidate, const std::string& usual) {
  if (const auto& left_out = candidate.first().left_out; candidate.is_launched() && left_out.contains("input/*"))
    return left_out.at("input/*");
  if (candidate.first().inferred_layout && !candidate.keys(Kind::input).empty())
    return "nothing shows how the tensor axis shards the modules' outputs";
  const bool saw_no_call = candidate.keys(Kind::input).empty() && candidate.keys(Kind::activation).empty();
  return candidate.is_launched() && saw_no_call
             ? "the step did not call the model that was found; record the loop with gradparity.record"
             : usual;
}

// What was recorded and then ignored needs no advice on recording it.
void note_ignored(const Evidence& evidence, Coverage& coverage) {
  const auto ignored = [&](const std::string& key) { return evidence.overrides.ignores(key); };
  for (Kind kind : {Kind::param, Kind::input, Kind::activation, Kind::loss, Kind::activation_grad, Kind::grad}) {
    const Strings& keys = evidence.candidate().keys(kind);
    const auto reason = coverage.unchecked.find(stage_of(kind));
    if (reason != coverage.unchecked.end() && !keys.empty() && std::ranges::all_of(keys, ignored))
      reason->second = "--ignore leaves out all that it needs";
  }
}

// A replay copies these from the candidate, so that they match proves nothing.
void discount_copies(const Evidence& evidence, Coverage& coverage) {
  for (const Step* step : {&evidence.reference(), &evidence.candidate()}) {
    for (const std::string& name : step->first().copied) {
      const Kind kind = capture::kind(name);
      if (kind == Kind::param && step->is_launched() && step == &evidence.candidate()) {
        coverage.unchecked[Stage::state] =
            "the job was given the baseline's weights; `check --own weights` would check its own";
      } else if (kind == Kind::param && evidence.candidate().is_launched()) {
        coverage.unchecked[Stage::state] =
            "the reference was given the job's starting weights; to check those too, diff two runs of `gradparity "
            "record`";
      } else if (kind == Kind::input || kind == Kind::param) {
        coverage.unchecked[stage_of(kind)] =
            "one run took it from the other, as a replay does; record a second run that makes its own";
      } else if (kind == Kind::argument) {
        coverage.scale_unchecked = "one capture copied from the other an argument that may scale the loss";
      }
    }
  }
}

void cover_activations(const Step& candidate, const Activations& found, Stage stage, Kind kind, Coverage& coverage) {
  constexpr const char* kOverwritten =
      "the output that the model returns differs, but its loss and its gradients agree, as where a fused loss "
      "overwrites the logits";
  if (found.overwritten) coverage.notes.emplace_back(kOverwritten);
  if (found.overwritten && found.tensors.empty()) {
    coverage.unchecked[stage] = kOverwritten;
  } else if (found.tensors.empty()) {
    coverage.unchecked[stage] =
        found.unfit > 0
            ? "the ranks' parts do not make up the reference's shapes; pad both runs alike, or say how they are "
              "sharded with placement="
            : why_unrecorded(candidate, fmt::format("the captures have no {}/ key in common; record with "
                                                    "activations=True, or in a scenario set capture.activations",
                                                    key_of(kind)));
  } else if (!found.in_order) {
    set_aside(coverage, stage, "the order of the ranks' samples is not known; record input/*");
  } else if (found.unfit > 0) {
    coverage.notes.push_back(
        fmt::format("{} of the {} pass went unchecked: the ranks' parts do not make up the reference's",
                    counted(found.unfit, "tensor"), name_of(stage)));
  }
}

void note_routing(const RoutingEvidence& routing, Coverage& coverage) {
  Index tokens = 0, flips = 0;
  double gap = 0;
  for (const capture::Flips& router : routing.routers) {
    tokens += router.tokens;
    flips += router.count;
    gap = std::max(gap, router.gap);
  }
  if (tokens == 0 || gap > routing.bound) return;
  coverage.notes.emplace_back("the reference took the candidate's choice of experts");
  if (flips > 0)
    coverage.notes.emplace_back("the reference's own choice differed for some tokens, within rounding of a tie");
}

void cover_gradients(const Evidence& evidence, Coverage& coverage) {
  if (evidence.overflowed()) {
    for (Stage stage : {Stage::backward, Stage::gradients}) {
      set_aside(coverage, stage, "the gradients overflowed, and a loss scaler skipped the step");
    }
    return;
  }
  if (evidence.gradients.empty())
    coverage.unchecked[Stage::gradients] = "the captures have no grad/ key in common; record grad/*";
  if (evidence.backward.in_order && evidence.backward.factor != 1) {
    coverage.notes.push_back(fmt::format(
        "the backward pass was compared at {:.3g} times the reference's, as where one run divides its gradients and "
        "the other its loss",
        evidence.backward.factor));
  }
}

void cover_clipping(const Evidence& evidence, Coverage& coverage) {
  if (evidence.skipped()) return set_aside(coverage, Stage::clipping, "a loss scaler skipped the step");
  const ClipEvidence& clipping = evidence.clipping;
  const auto& norms = clipping.audit.norms;
  const bool logged = std::ranges::any_of(norms, [](const NormAudit& norm) { return !norm.logged.empty(); });
  const bool has_clipped = std::ranges::any_of(norms, &NormAudit::takes_effect);
  const bool clips =
      std::ranges::any_of(norms, [](const NormAudit& norm) { return std::isfinite(norm.clip.max_norm); });
  for (const std::string& key : clipping.norms_compared) {
    coverage.notes.push_back(
        key + " does not follow from the captured gradients in the reference, so the two logged norms were compared");
  }
  if (!clipping.reference_norms_ok && clipping.norms_compared.empty()) {
    coverage.notes.emplace_back("the reference's logged norm does not follow from its own gradients; inspect it");
  }
  if (clipping.hides_scale()) {
    coverage.scale_unchecked = fmt::format(
        "both runs' gradients have a norm of {:g}, so they may have been read after a clip", *clipping.threshold_met);
  }
  if (clipping.audit.clipped.empty()) {
    if (!logged)
      coverage.unchecked[Stage::clipping] =
          "the candidate has no grad_norm and no clipped/ key; log grad_norm=, or record clipped/*";
    if (logged && has_clipped)
      coverage.notes.emplace_back("the norm was checked, but no clipped/ key shows that it was applied");
  } else if (clipping.basis == ClipEvidence::Basis::none) {
    coverage.set_aside.insert(Stage::clipping);
    coverage.notes.emplace_back("clipped/ went unchecked: no threshold is declared, and the reference has no such key");
    if (!logged)
      coverage.unchecked[Stage::clipping] =
          "no threshold is declared, and the reference has no clipped/ key; log max_norm=, or record clipped/*";
  } else if (clips && !has_clipped && !logged && clipping.basis == ClipEvidence::Basis::formula) {
    coverage.unchecked[Stage::clipping] =
        "the candidate logged no gradient norm, and the norm stayed below max_norm; log grad_norm=";
  } else if (const auto& lines = evidence.candidate().first().lines; !clips && !logged && lines.contains("norm")) {
    coverage.unchecked[Stage::clipping] = fmt::format(
        "{} takes a norm of the gradients, and nothing was clipped by it; lower the threshold to check a clip",
        lines.at("norm"));
  }
}

bool updates_are_lost(const Comparisons& updates) {
  double lost = 0, all = 0;
  for (const Comparison& update : updates) {
    all += update.direct.bb;
    lost += update.negligible() ? update.direct.bb : 0;
  }
  return 2 * lost >= all;
}

void cover_update(const Evidence& evidence, Coverage& coverage) {
  const Step &reference = evidence.reference(), &candidate = evidence.candidate();
  const bool stateless = reference.keys(Kind::state).empty() || candidate.keys(Kind::state).empty();
  const auto still = [](const Comparison& update) { return update.direct.peak_b == 0; };
  if (!evidence.history.updates_unknown.empty()) {
    set_aside(coverage, Stage::update, evidence.history.updates_unknown);
  } else if (evidence.history.steps == 0 && evidence.step() > 0 && stateless) {
    set_aside(coverage, Stage::update,
              "the captures start late, without the optimizer's state; record state/*, or from step 0");
  } else if (evidence.skipped() && (reference.skipped().empty() || candidate.skipped().empty())) {
    set_aside(coverage, Stage::update, "a loss scaler skipped a step in one run alone");
  } else if (evidence.updates.empty()) {
    coverage.unchecked[Stage::update] =
        "the captures have no param/ and updated/ keys in common; record both, with an optimizer that steps";
  } else if (std::ranges::all_of(evidence.updates, still)) {
    coverage.unchecked[Stage::update] =
        evidence.skipped()
            ? "a loss scaler skipped the step"
            : "the reference's weights did not move, as under a learning rate of zero; record more steps";
  } else if (updates_are_lost(evidence.updates)) {
    coverage.unchecked[Stage::update] =
        failing(evidence.gradients).empty()
            ? "most of the weight updates are lost in the rounding of weights or gradients; raise the learning rate"
            : "the gradients that it starts from differ; fix those first";
  }
}

// A tensor that is within its own bound of zero could have been anything of that size.
void discount_residue(const Evidence& evidence, Coverage& coverage) {
  for (Stage stage : {Stage::forward, Stage::loss, Stage::backward, Stage::gradients}) {
    if (!std::ranges::all_of(evidence.of(stage), &Comparison::negligible)) continue;
    coverage.unchecked.try_emplace(
        stage, "its values are no larger than their rounding errors; record it in a higher precision");
  }
}

// The power that a pass states is that of the other steps, so it has to say where this one sees much less.
void note_joined_step(const Evidence& evidence, Coverage& coverage) {
  if (!evidence.is_joined_besides()) return;
  coverage.notes.push_back(
      fmt::format("step {} took the ranks' rows as one batch, to see whether their split matters. That rounds "
                  "otherwise, so the sensitivity is that of the steps before",
                  evidence.step()));
  if (!evidence.noise.rounding().narrow() || evidence.has_same_loss_inputs()) return;
  coverage.notes.push_back(
      fmt::format("an error that comes from splitting the batch shows only above {}; fp32 is sharper",
                  scientific(overall_power_of(evidence, coverage).power)));
}

}  // namespace

// Ranks mostly say the same, and keys are mostly left out for a few reasons.
void pass_on_warnings(const Step& step, std::string_view whose, Strings& notes, const Step* other) {
  std::set<std::string> warnings;
  std::map<std::string, std::set<std::string>> left_out;  // by reason
  for (const capture::Record& record : step.records()) {
    warnings.insert(record.warnings.begin(), record.warnings.end());
    for (const auto& [key, reason] : record.left_out) left_out[reason].insert(key);
  }
  for (const capture::Record& said :
       other != nullptr ? std::span(other->records()) : std::span<const capture::Record>{}) {
    for (const std::string& warning : said.warnings) warnings.erase(warning);
    for (const auto& [key, reason] : said.left_out) left_out[reason].erase(key);
  }
  std::erase_if(left_out, [](const auto& item) { return item.second.empty(); });
  for (const std::string& warning : warnings) notes.push_back(fmt::format("in the {}, {}", whose, warning));
  for (const auto& [reason, keys] : left_out) {
    notes.push_back(
        fmt::format("the {}'s capture left out {}: {}", whose, in_words({keys.begin(), keys.end()}, "and", 3), reason));
  }
}

Selection Coverage::admitted(const Evidence& evidence, Stage stage) const {
  return set_aside.contains(stage) ? Selection{} : evidence.of(stage);
}

Selection Coverage::admitted(const Evidence& evidence) const {
  Selection all;
  for (Stage stage : kComparedStages) std::ranges::copy(admitted(evidence, stage), std::back_inserter(all));
  return all;
}

Selection Coverage::suspects(const Evidence& evidence, Stage stage) const {
  return stage == Stage::loss && !evidence.loss.differs() ? Selection{} : failing(admitted(evidence, stage));
}

Coverage coverage_of(const Evidence& evidence) {
  Coverage coverage;
  if (evidence.compute != evidence.reference_compute && !evidence.candidate().keys(Kind::grad).empty()) {
    coverage.notes.push_back(
        fmt::format("the candidate computes in {} and the reference in {}; the bounds allow for the coarser",
                    name_of(evidence.compute), name_of(evidence.reference_compute)));
  }
  const auto own = evidence.candidate().first().weights_in_use, theirs = evidence.reference().first().weights_in_use;
  if (own && theirs && own != theirs && evidence.compute == evidence.reference_compute) {
    coverage.notes.push_back(
        fmt::format("the candidate computes with {} weights and the reference with {} ones, as a mixed-precision "
                    "policy and autocast "
                    "do; outputs may be in either type",
                    name_of(*own), name_of(*theirs)));
  }
  if (evidence.truth == Truth::far) {
    coverage.notes.emplace_back(
        "the high-precision run differs from both runs, which agree, so the bounds come from the dtype");
  }
  if (std::ranges::count(evidence.state, Kind::param, &Comparison::kind) == 0)
    coverage.unchecked[Stage::state] = "the captures have no param/ key in common; record param/*";
  const RowMatch& rows = evidence.rows.candidate;
  if (rows.state == RowMatch::State::unknown)
    coverage.unchecked[Stage::data] = why_unrecorded(evidence.candidate(), rows.reason);
  discount_copies(evidence, coverage);
  cover_activations(evidence.candidate(), evidence.forward, Stage::forward, Kind::activation, coverage);
  note_routing(evidence.routing, coverage);
  for (const std::string& key : evidence.counters)
    coverage.notes.push_back(key + " counts each rank's own tokens, so the ranks' sum was compared");
  for (const std::string& key : counters_of_one_rank(evidence))
    coverage.notes.push_back(key + " counts each rank's own tokens outside the model, and is unchecked");
  if (evidence.loss.counts_differ()) coverage.notes.push_back(evidence.loss.describe_counts());
  if (!evidence.loss.loss) {
    coverage.unchecked[Stage::loss] = evidence.candidate().is_launched()
                                          ? "a backward pass was not seen to start from one number"
                                          : "the captures do not both have a loss; log loss=";
  }
  cover_activations(evidence.candidate(), evidence.backward, Stage::backward, Kind::activation_grad, coverage);
  cover_gradients(evidence, coverage);
  cover_clipping(evidence, coverage);
  cover_update(evidence, coverage);
  if (failing(evidence.updates).empty()) {
    for (const std::string& text :
         differing_settings(evidence.reference(), evidence.candidate(), evidence.reference().keys(Kind::grad)))
      coverage.notes.push_back(text + "; the weight updates do not show it");
  }
  discount_residue(evidence, coverage);
  note_joined_step(evidence, coverage);
  note_ignored(evidence, coverage);
  pass_on_warnings(evidence.candidate(), "candidate", coverage.notes);
  pass_on_warnings(evidence.reference(), "reference", coverage.notes, &evidence.candidate());
  return coverage;
}

std::pair<Replicas, Replicas> check_open_replicas(const Evidence& evidence, const Coverage& coverage) {
  Compared own, theirs;
  for (const Comparison* tensor : coverage.admitted(evidence)) {
    own[tensor->key] = {tensor->tensor.get(), tensor->overridden};
    theirs[tensor->key] = {tensor->reference.terms[0].tensor.get(), tensor->overridden};
  }
  for (const Comparison& buffer : evidence.buffers) own[buffer.key] = {buffer.tensor.get(), buffer.overridden};
  return {evidence::check_open_replicas(evidence.candidate(), own, evidence.overrides),
          evidence::check_open_replicas(evidence.reference(), theirs, evidence.overrides)};
}

void remember(const Evidence& evidence, const Coverage& coverage, History& history) {
  ++history.steps;
  history.took_microbatches |= !evidence.reference().first().microbatches.empty();
  history.counters.insert(evidence.counters.begin(), evidence.counters.end());
  for (const std::string& key : counters_of_one_rank(evidence)) history.counters.insert(key);
  history.previous = evidence.runs.candidate;
  for (const Comparison* tensor : coverage.admitted(evidence, Stage::gradients)) {
    const std::string name = capture::name_in(tensor->key);
    Errors& largest = history.gradient_noise[name];
    const double root = std::sqrt(tensor->tensor->size());
    largest = {std::max(largest.candidate, tensor->carried() / root),
               std::max(largest.reference, tensor->observed.noise.value_or(0) / root)};
    if (tensor->negligible()) history.idle.insert(name);
  }
  history.weight_distance.clear();
  for (const Comparison* tensor : coverage.admitted(evidence, Stage::update)) {
    history.weight_distance[capture::name_in(tensor->key)] = tensor->direct.distance();
  }
  const Step* truth = evidence.baseline_truth();
  history.truth_ahead |= truth != nullptr && truth->skipped().empty() != evidence.reference().skipped().empty();
  history.unmatched_skips += evidence.reference().skipped().empty() != evidence.candidate().skipped().empty() ? 1 : 0;
  if (coverage.set_aside.contains(Stage::update)) history.updates_unknown = coverage.unchecked.at(Stage::update);
}

}  // namespace gradparity::diagnose::decision
