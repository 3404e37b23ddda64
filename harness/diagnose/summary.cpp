#include "harness/diagnose/summary.h"

#include <algorithm>
#include <fmt/format.h>

namespace gradparity::diagnose {
namespace {

// Errors by rank cost another pass and a number per rank, so only the first failing tensors get them.
constexpr Index kMostRankErrors = 4096, kLeastTensorsWithRankErrors = 8;

std::optional<double> first_value(const Step& step, const std::string& key) {
  const auto values = by_rank(step, key);
  const auto found = std::ranges::find_if(values, [](double value) { return !std::isnan(value); });
  return found == values.end() ? std::nullopt : std::optional(*found);
}

}  // namespace

void Summary::note(const std::string& text) {
  if (std::ranges::count(judgement_.notes, text) == 0) judgement_.notes.push_back(text);
}

void Summary::add_tensors(const Evidence& evidence) {
  const Step& candidate = evidence.candidate();
  const Index most = std::max(kMostRankErrors, kLeastTensorsWithRankErrors * candidate.ranks());
  for (const Comparison* tensor : evidence.all()) {
    const bool is_state = std::ranges::count(Strings{"param", "buffer", "state"}, capture::kind_of(tensor->key)) > 0;
    const bool ok = tensor->ok || (tensor->key == "loss" && !evidence.loss.differs());
    // Later weights are the earlier updates again, and copied ones prove nothing.
    if (ok && is_state && (evidence.history.steps > 0 || evidence.unchecked.contains("state"))) continue;
    TensorResult& result = judgement_.tensors.emplace_back(
        TensorResult{evidence.step(), tensor->key, tensor->error(), tensor->bound(), ok});
    if (ok || rank_errors_ >= most || !tensor->view.complete()) continue;
    result.rank_errors = errors_by_rank(tensor->view, tensor->baseline(), candidate.ranks());
    rank_errors_ += candidate.ranks();
  }
  for (const NormAudit& norm : evidence.clipping.norms) {
    if (!norm.logged.empty())
      judgement_.tensors.push_back({evidence.step(), norm.clip.norm_key, norm.error, norm.bound, norm.ok()});
  }
  if (evidence.loss.loss && !evidence.loss.loss->ok && !evidence.loss.differs() && judgement_.findings.empty()) {
    note(
        "the ranks' logged losses match the reference's only when weighted by their tokens; the gradients are weighted "
        "rightly");
  }
}

// An error is caught for certain once it passes the bound by the error that is there already.
void Summary::add_power(const Evidence& evidence) {
  double allowed = 0, distance = 0, size = 0;
  Power power;
  for (const Comparison& tensor : evidence.gradients) {
    allowed = std::hypot(allowed, tensor.allowed);
    distance = std::hypot(distance, tensor.distance);
    size = std::hypot(size, tensor.observed.size);
    if (tensor.negligible()) {
      if (tensor.observed.size > 0) negligible_.insert(tensor.key);
    } else if (tensor.bound() + tensor.error() >= power.weakest) {
      power.weakest = tensor.bound() + tensor.error();
      power.weakest_tensor = tensor.key;
    }
  }
  if (power.weakest_tensor.empty()) return;
  power.overall = (allowed + distance) / size;
  // A further factor multiplies the one that is there. Where the user bounds every tensor, none was fitted.
  const CommonScale& scale = evidence.scale;
  const double by_fit = (scale.bound + std::abs(scale.factor - 1)) / std::min(1.0, scale.factor);
  power.scale = scale.bound > 0 ? std::min(by_fit, power.overall) : power.overall;
  Power& all = judgement_.power ? *judgement_.power : judgement_.power.emplace(power);
  all.overall = std::max(all.overall, power.overall);
  all.scale = std::max(all.scale, power.scale);
  if (power.weakest > all.weakest)
    std::tie(all.weakest, all.weakest_tensor) = std::tie(power.weakest, power.weakest_tensor);
}

void Summary::add(const Evidence& evidence) {
  const Step &reference = evidence.reference(), &candidate = evidence.candidate();
  judgement_.mesh = candidate.mesh();
  judgement_.places.clear();
  for (const capture::Record& record : candidate.records()) judgement_.places.push_back(record.place);
  if (!evidence.gradients.empty())
    judgement_.bounds = evidence.measured && judgement_.bounds != "dtype" ? "measured" : "dtype";
  judgement_.repeat = judgement_.repeat || evidence.sides.repeat != nullptr;
  judgement_.steps.push_back({.step = evidence.step(),
                              .loss = evidence.loss.combined,
                              .reference_loss = evidence.loss.expected,
                              .reference_grad_norm = first_value(reference, "grad_norm"),
                              .losses = by_rank(candidate, "loss"),
                              .tokens = by_rank(candidate, "tokens"),
                              .grad_norms = by_rank(candidate, "grad_norm"),
                              .skipped = !candidate.skipped().empty()});
  for (const std::string& stage : kStages) {
    const auto why = evidence.unchecked.find(stage);
    if (why == evidence.unchecked.end()) {
      checked_.insert(stage);
    } else {
      unchecked_.try_emplace(stage, evidence.step(), why->second);
    }
  }
  for (const std::string& text : evidence.notes) note(text);
  add_tensors(evidence);
  if (judgement_.findings.empty()) add_power(evidence);
}

void Summary::finish() {
  for (const std::string& stage : kStages) {
    const auto why = unchecked_.find(stage);
    if (checked_.contains(stage)) {
      judgement_.checked.push_back(stage);
      if (why != unchecked_.end())
        note(fmt::format("in step {} the stage \"{}\" went unchecked: {}", why->second.first, stage,
                         why->second.second));
    } else {
      judgement_.unchecked.push_back({stage, why != unchecked_.end() ? why->second.second : "no step was compared"});
    }
  }
  if (judgement_.findings.empty()) {
    if (negligible_.empty()) return;
    note(fmt::format("rounding errors are as large as the values in {}, such as {}; only the size was checked there",
                     counted(std::ssize(negligible_), "gradient"), *negligible_.begin()));
    return;
  }
  judgement_.power.reset();
  std::set<std::pair<Index, std::string>> named;
  for (const Finding& finding : judgement_.findings) {
    for (const std::string& key : finding.tensors) named.emplace(finding.step, key);
  }
  for (TensorResult& tensor : judgement_.tensors) {
    const bool blamed = named.contains({tensor.step, tensor.key});
    judgement_.findings[0].consequences += !tensor.ok && !blamed ? 1 : 0;
    if (blamed) tensor.ok = false;
  }
}

}  // namespace gradparity::diagnose
