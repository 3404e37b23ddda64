#include "harness/diagnose/decision/summary.h"

#include <algorithm>
#include <fmt/format.h>

#include "harness/core/text.h"
#include "harness/diagnose/decision/power.h"
#include "harness/diagnose/rules/balance/rules.h"

namespace gradparity::diagnose::decision {
namespace {

// Errors by rank cost another pass and a number per rank, so only the first failing tensors get them.
constexpr Index kMostRankErrors = 4096, kLeastTensorsWithRankErrors = 8;

std::optional<double> first_value(const Step& step, const std::string& key) {
  const auto values = by_rank(step, key);
  const auto found = std::ranges::find_if(values, [](double value) { return !std::isnan(value); });
  return found == values.end() ? std::nullopt : std::optional(*found);
}

SumChecks all_of(const Balance& balance) {
  SumChecks checks;
  for (const SumCheck& check : balance.checks) checks.push_back(&check);
  return checks;
}

// Where this step's bounds come from, unless an earlier step's were looser.
std::string looser_bounds(const Evidence& evidence, const std::string& earlier) {
  if (earlier == "dtype") return earlier;
  if (evidence.noise.rounding().same_bits) return earlier.empty() ? "same_bits" : earlier;
  return evidence.measured() || evidence.has_stated_noise() ? "measured" : "dtype";
}

}  // namespace

void Summary::note(const std::string& text) {
  if (std::ranges::count(judgement_.notes, text) == 0) judgement_.notes.push_back(text);
}

bool Summary::has_room_for_rank_errors() {
  const auto ranks = std::ssize(judgement_.places);
  if (rank_errors_ >= std::max(kMostRankErrors, kLeastTensorsWithRankErrors * ranks)) return false;
  rank_errors_ += ranks;
  return true;
}

void Summary::add_sum_checks(Index step, const Balance& balance) {
  for (const SumCheck& check : balance.checks) {
    TensorResult& result = judgement_.tensors.emplace_back(TensorResult{
        step, balance_key(check.key), check.relative(check.distance), check.relative(check.allowed), check.ok});
    // A sum's sketch cannot be cut into shards, so only replicas have errors of their own.
    if (check.ok || check.copies.size() < 2 || !has_room_for_rank_errors()) continue;
    result.rank_errors.assign(judgement_.places.size(), std::nan(""));
    for (const Proportion& copy : check.copies) {
      for (int rank : rules::balance::holders_of(check, copy.copy))
        result.rank_errors[rank] =
            std::fmin(result.rank_errors[rank], check.relative(check.distance_of(copy, balance.factor)));
    }
  }
  for (const auto& [reason, keys] : balance.left_out) {
    note(fmt::format("the sum over ranks and microbatches is unchecked for {}, such as {}: {}",
                     counted(keys.size(), "gradient"), keys[0], reason));
  }
}

void Summary::add_norms(Index step, const ClipAudit& audit) {
  for (const NormAudit& norm : audit.norms) {
    if (!norm.logged.empty())
      judgement_.tensors.push_back({step, norm.clip.norm_key, norm.error, norm.bound, norm.ok()});
  }
}

void Summary::add_tensors(const Evidence& evidence, const Coverage& coverage, const Balance* balance) {
  Selection tensors = coverage.admitted(evidence);
  std::ranges::copy(evidence::all_of(evidence.buffers), std::back_inserter(tensors));
  for (const Comparison* tensor : tensors) {
    const bool is_state = capture::is_state(tensor->kind());
    const bool ok = tensor->ok || (tensor->kind() == Kind::loss && !evidence.loss.differs());
    // Later weights are the earlier updates again, and copied ones prove nothing.
    if (ok && is_state && (evidence.history.steps > 0 || coverage.unchecked.contains(Stage::state))) continue;
    TensorResult& result = judgement_.tensors.emplace_back(
        TensorResult{evidence.step(), tensor->key, tensor->error(), tensor->bound(), ok});
    if (ok || !tensor->tensor->layout().complete || !has_room_for_rank_errors()) continue;
    result.rank_errors = errors_by_rank(*tensor->tensor, tensor->baseline(), evidence.candidate().ranks());
  }
  if (!evidence.skipped()) add_norms(evidence.step(), evidence.clipping.audit);
  if (balance != nullptr) add_sum_checks(evidence.step(), *balance);
  const bool is_reweighted = evidence.loss.loss && !evidence.loss.loss->ok && !evidence.loss.differs();
  if (is_reweighted && judgement_.findings.empty() && !evidence.overflowed()) {
    note(
        "the ranks' logged losses match the reference's only when weighted by their tokens; the gradients are within "
        "their bounds");
  }
}

void Summary::add_residue(const Evidence& evidence, const Coverage& coverage) {
  for (const Comparison* tensor : coverage.admitted(evidence, Stage::gradients)) {
    if (tensor->negligible() && tensor->observed.size > 0) negligible_.insert(tensor->key);
  }
  for (const Comparison& tensor : evidence.doubtful) {
    doubtful_[tensor.key] = std::max(doubtful_[tensor.key], tensor.distance / tensor.observed.size);
  }
  for (const Comparison* move : coverage.unchecked.contains(Stage::update) ? Selection{} : evidence.of(Stage::update)) {
    if (move->negligible() && move->observed.size > 0) lost_updates_.insert(move->key);
  }
}

void Summary::add_stage(Stage stage, Index step, const std::string& why_unchecked) {
  if (why_unchecked.empty()) {
    checked_.insert(stage);
  } else {
    unchecked_.try_emplace(stage, std::vector<Index>{}, why_unchecked).first->second.first.push_back(step);
  }
}

void Summary::add_step(const Step& step, const Coverage& coverage, const Balance* balance) {
  judgement_.mesh = step.mesh();
  judgement_.places.clear();
  for (const capture::Record& record : step.records()) judgement_.places.push_back(record.place);
  judgement_.steps.push_back({.step = step.number(),
                              .losses = by_rank(step, key_of(Kind::loss)),
                              .tokens = by_rank(step, key_of(Kind::tokens)),
                              .grad_norms = by_rank(step, key_of(Kind::grad_norm)),
                              .skipped = !step.skipped().empty()});
  for (Stage stage : kComparedStages) {
    const auto why = coverage.unchecked.find(stage);
    add_stage(stage, step.number(), why == coverage.unchecked.end() ? "" : why->second);
  }
  if (balance != nullptr) add_stage(Stage::balance, step.number(), balance->unchecked);
  if (balance != nullptr && balance->unchecked.empty()) judgement_.steps.back().balance_factor = balance->factor;
  for (const std::string& text : coverage.notes) note(text);
  if (scale_unchecked_.empty()) scale_unchecked_ = coverage.scale_unchecked;
}

void Summary::add(const Evidence& evidence, const Coverage& coverage) {
  if (!evidence.runs.reference) return add_alone(evidence, coverage);
  // A capture without contributions never offered a balance, and the comparison leaves nothing open for it.
  const Balance* balance = evidence.candidate().first().contributions ? &evidence.balance : nullptr;
  add_step(evidence.candidate(), coverage, balance);
  if (!coverage.admitted(evidence, Stage::gradients).empty() && !evidence.is_joined_besides())
    judgement_.bounds = looser_bounds(evidence, judgement_.bounds);
  judgement_.repeat = judgement_.repeat || evidence.runs.repeat != nullptr;
  StepScalars& scalars = judgement_.steps.back();
  scalars.loss = evidence.loss.combined;
  scalars.reference_loss = evidence.loss.expected;
  scalars.reference_grad_norm = first_value(evidence.reference(), key_of(Kind::grad_norm));
  add_tensors(evidence, coverage, balance);
  if (!judgement_.findings.empty() || (evidence.is_joined_besides() && judgement_.power)) return;
  add_residue(evidence, coverage);
  auto power = power_of(evidence, coverage);
  if (!power) return;
  if (const auto own = balance != nullptr ? power_of(all_of(*balance)) : std::nullopt) power->balance = own->balance;
  judgement_.power = weaker(judgement_.power.value_or(*power), *power);
}

void Summary::add_alone(const Evidence& evidence, const Coverage& coverage) {
  const Step& step = evidence.candidate();
  const Balance& balance = evidence.balance;
  const ClipAudit& clipping = evidence.clipping.audit;
  add_step(step, coverage, &balance);
  add_sum_checks(step.number(), balance);
  if (!coverage.set_aside.contains(Stage::clipping)) add_norms(step.number(), clipping);
  auto power = power_of(all_of(balance));
  if (!balance.checks.empty()) judgement_.bounds = name_of(Stage::balance);
  if (!power || !judgement_.findings.empty()) return;
  if (!coverage.unchecked.contains(Stage::clipping)) power->clip_norm = power_of(clipping);
  judgement_.power = weaker(judgement_.power.value_or(*power), *power);
}

void Summary::note_residue() {
  if (!negligible_.empty()) {
    note(
        fmt::format("rounding errors can be as large as the values in {}, such as {}; there only the size was checked, "
                    "and that no known fault fits",
                    counted(std::ssize(negligible_), "gradient"), *negligible_.begin()));
  }
  if (!doubtful_.empty() && judgement_.bounds == "dtype") {
    Strings keys;
    double most = 0;
    for (const auto& [key, error] : doubtful_)
      std::tie(keys.emplace_back(), most) = std::pair(key, std::max(most, error));
    note(fmt::format(
        "{} up to {} from the reference's, which drift or cancelling terms can explain, and so can a "
        "fault; a run in a higher precision would tell: {}",
        rules::with_verb(keys.size(), "gradient", "is", "are"), scientific(most), in_words(keys, "and", 6)));
  }
  if (!lost_updates_.empty()) {
    note(fmt::format("rounding hides the size of the update in {}, such as {}",
                     counted(std::ssize(lost_updates_), "weight"), *lost_updates_.begin()));
  }
}

void Summary::finish() {
  for (const Stage stage : kAllStages) {
    const auto why = unchecked_.find(stage);
    if (checked_.contains(stage)) {
      judgement_.checked.emplace_back(stage);
      if (why != unchecked_.end())
        note(fmt::format("in {} the stage \"{}\" went unchecked: {}", list_steps(why->second.first), name_of(stage),
                         why->second.second));
    } else if (stage != Stage::balance || why != unchecked_.end()) {
      judgement_.unchecked.push_back({stage, why != unchecked_.end() ? why->second.second : "no step was compared"});
    }
  }
  if (!scale_unchecked_.empty()) judgement_.unchecked.push_back({Stage::scale, scale_unchecked_});
  if (judgement_.findings.empty()) return note_residue();
  judgement_.power.reset();
  std::set<std::pair<Index, std::string>> named;
  for (const Finding& finding : judgement_.findings) {
    for (const std::string& key : finding.tensors)
      named.emplace(finding.step, finding.stage == Stage::balance ? balance_key(key) : key);
  }
  for (TensorResult& tensor : judgement_.tensors) {
    const bool blamed = named.contains({tensor.step, tensor.key});
    // A gradient and its sum check are one difference.
    const bool counted_apart = is_balance_key(tensor.key) || (capture::kind(tensor.key) == Kind::grad &&
                                                              named.contains({tensor.step, balance_key(tensor.key)}));
    judgement_.findings[0].consequences += !tensor.ok && !blamed && !counted_apart ? 1 : 0;
    if (blamed) tensor.ok = false;
  }
}

}  // namespace gradparity::diagnose::decision
