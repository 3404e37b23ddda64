// clipping.h, loss.h, evidence.h, weights.h, updates.h, root_cause.h and summary.h

#include <algorithm>

#include "compat/convert.h"
#include "harness/diagnose/evidence/state.h"
#include "harness/diagnose/evidence/updates.h"
#include "harness/diagnose/root_cause.h"
#include "harness/diagnose/summary.h"
#include "harness/diagnose/updates.h"
#include "harness/diagnose/weights.h"

namespace gradparity::diagnose {

using compat::Current;
using compat::current;
using compat::released;

bool ClipAudit::norms_ok() const { return std::ranges::all_of(norms, &NormAudit::ok); }
double clip_coefficient(double max_norm, double norm) { return evidence::clip_coefficient(max_norm, norm); }
std::vector<capture::Clip> clips_or_none(const Step& step) { return evidence::clips_or_none(step); }

ClipAudit audit_clipping(const Step& step, const std::vector<capture::Clip>& clips,
                         const std::map<std::string, double>& l2_norms, const Overrides& overrides) {
  evidence::KnownGradients known;
  for (const auto& [key, norm] : l2_norms) {
    if (step.has(key)) known[key] = {compare::stored_tensor(step, key), norm};
  }
  return released(evidence::audit_clipping(step, clips, known, overrides));
}

std::string LossEvidence::describe_counts() const {
  return evidence::LossEvidence{.tokens = tokens, .expected_tokens = expected_tokens}.describe_counts();
}

LossEvidence compare_losses(const LossInputs& inputs, const Overrides& overrides) {
  return released(evidence::compare_losses({inputs.reference, inputs.candidate, inputs.truth, inputs.repeat},
                                           noise::NoiseModel(current(inputs.rounding), inputs.drift), overrides));
}

std::vector<double> by_rank(const Step& step, const std::string& key) { return evidence::by_rank(step, key); }

Suspects Evidence::all() const {
  Suspects every;
  for (const Comparisons* stage :
       {&state, &fixed_inputs, &forward, &backward, &gradients, &clipping.clipped, &updates}) {
    if (stage == &backward && loss.loss) every.push_back(&*loss.loss);
    for (const Comparison& tensor : *stage) every.push_back(&tensor);
  }
  return every;
}

std::unique_ptr<Evidence> gather_evidence(Sides sides, const Sides& next, const History& history,
                                          const Overrides& overrides) {
  const evidence::History before = current(history);
  const evidence::Evidence step = evidence::gather(current(sides), current(next), before, overrides);
  const decision::Coverage coverage = decision::coverage_of(step);
  const auto admitted = [&](Stage stage) { return released(coverage.admitted(step, stage)); };
  const noise::Rounding& rounding = step.noise.rounding();
  const evidence::Scale& scale = step.scale.common;
  if (!step.measured()) sides.truth.reset();
  auto result = std::make_unique<Evidence>(Evidence{.sides = std::move(sides),
                                                    .history = history,
                                                    .overrides = overrides,
                                                    .compute = step.compute,
                                                    .reference_compute = step.reference_compute,
                                                    .rounding = {rounding.compute, rounding.sum, rounding.flips},
                                                    .measured = step.measured(),
                                                    .drift = step.noise.drift(),
                                                    .state = admitted(Stage::state),
                                                    .fixed_inputs = admitted(Stage::data),
                                                    .rows = released(step.rows.candidate),
                                                    .forward = admitted(Stage::forward),
                                                    .backward = admitted(Stage::backward),
                                                    .gradients = admitted(Stage::gradients),
                                                    .loss = released(step.loss),
                                                    .scale = {scale.factor, scale.bound, scale.ok},
                                                    .updates = admitted(Stage::update),
                                                    .notes = coverage.notes,
                                                    .distrust = decision::distrust(step, coverage),
                                                    .excused = step.skipped()});
  if (!step.skipped()) result->clipping = {released(step.clipping.audit).norms, admitted(Stage::clipping)};
  for (const auto& [stage, why] : coverage.unchecked) result->unchecked[stage_name(stage)] = why;
  return result;
}

void remember(const Evidence& evidence, History& history) {
  const Current now(evidence);
  evidence::History next = current(history);
  decision::remember(now.step, now.coverage, next);
  history = released(next);
}

void compare_state(Evidence& evidence) {
  Current now(evidence);
  now.step.noise = noise::NoiseModel(current(evidence.rounding));
  now.step.state = evidence::compare_state(now.step);
  evidence.drift = evidence::drift_of(now.step);
  bound_statistics(now.step.state, now.step, noise::NoiseModel(current(evidence.rounding), evidence.drift));
  evidence.state = released(all_of(now.step.state));
}

Comparisons compare_updates(const Evidence& evidence, const Sides& next) {
  return released(all_of(evidence::compare_updates(Current(evidence).step, current(next))));
}

std::vector<Finding> find_causes(const Evidence& evidence) {
  const Current now(evidence);
  return decision::find_causes(now.step, now.coverage);
}

Finding complete(Finding finding, const Step& step, const std::string& stage) {
  finding = decision::complete(std::move(finding), step, Stage::structure);
  finding.stage = stage;
  return finding;
}

Summary::Summary(Judgement& judgement) : current_(std::make_shared<decision::Summary>(judgement)) {}

void Summary::add(const Evidence& evidence) {
  const Current now(evidence);
  current_->add(now.step, now.coverage);
}

void Summary::finish() { current_->finish(); }

}  // namespace gradparity::diagnose
