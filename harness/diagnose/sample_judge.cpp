#include "harness/diagnose/sample_judge.h"

#include <algorithm>

#include "harness/diagnose/decision/audits.h"
#include "harness/diagnose/rules/rule.h"
#include "harness/diagnose/step_judge.h"

namespace gradparity::diagnose {
namespace {

constexpr std::size_t kMostEntries = 512, kMostWarnings = 16;

// A pattern may be meant for parameters that are trained only later, so one that fits no key is no error here.
Overrides overrides_for(const capture::Capture& sample, std::vector<Override> list) {
  if (list.empty()) return {};
  const std::set<std::string> keys = decision::overridable_keys({&sample});
  std::erase_if(list, [&](const Override& given) {
    return std::ranges::none_of(keys, [&](const std::string& key) { return fits(given.pattern, key); });
  });
  return {list, keys};
}

Sample sample_of(const Judgement& judged, const std::vector<Index>& steps) {
  Sample sample{steps.front(), steps.back(), std::ssize(steps)};
  for (const TensorResult& tensor : judged.tensors) {
    const double share = tensor.error == 0 ? 0 : tensor.error / tensor.bound;
    double& most = sample.of_bound[name_of(stage_of_result(tensor.key))];
    most = std::max(most, std::isnan(share) ? HUGE_VAL : share);
  }
  for (const Finding& finding : judged.findings) {
    if (double& most = sample.of_bound[finding.stage.name()]; most <= 1) most = HUGE_VAL;
  }
  return sample;
}

void merge(Sample& sample, const Sample& later) {
  sample.last_step = later.last_step;
  sample.steps += later.steps;
  for (const auto& [stage, share] : later.of_bound) sample.of_bound[stage] = std::max(sample.of_bound[stage], share);
}

}  // namespace

std::vector<Finding> SampleJudge::add(const capture::Capture& sample) {
  shows_the_last_ = false;
  const Overrides overrides = overrides_for(sample, overrides_);
  StepJudge judge({.is_sample = true, .overrides = overrides});
  for (Index number : sample.steps()) {
    judge.add({.candidate = sample.step(number)});
    seen_.add(*sample.step(number), overrides);
  }
  Judgement judged = judge.finish();
  decision::add_audits(sample, nullptr, overrides, judged);
  remember(judged, sample.steps());

  const bool had_failed = !findings_.empty();
  std::vector<Finding> fresh;
  for (const Finding& finding : judged.findings) {
    // Once the ranks have parted, all later samples show that.
    const bool is_news = !had_failed || (finding.cause != Cause::unexplained &&
                                         std::ranges::count(findings_, finding.cause, &Finding::cause) == 0);
    if (is_news) fresh.push_back(finding);
  }
  // Replicas that had parted before the sample say less than the fault that is still parting them.
  std::ranges::stable_partition(fresh, [](const Finding& finding) { return finding.cause != Cause::unexplained; });
  findings_.insert(findings_.end(), fresh.begin(), fresh.end());
  shows_the_last_ = !had_failed && (judged.verdict != Verdict::inconclusive || !power_);
  if (shows_the_last_) shown_ = std::move(judged);
  return fresh;
}

void SampleJudge::remember(const Judgement& judged, const std::vector<Index>& steps) {
  if (samples_.size() == kMostEntries && count_ % per_entry_ == 0) {
    for (std::size_t i = 0; i < kMostEntries / 2; ++i) merge(samples_[i] = samples_[2 * i], samples_[2 * i + 1]);
    samples_.resize(kMostEntries / 2);
    per_entry_ *= 2;
  }
  if (count_++ % per_entry_ == 0) {
    samples_.push_back(sample_of(judged, steps));
  } else {
    merge(samples_.back(), sample_of(judged, steps));
  }
  for (const std::string& text : judged.warnings) {
    if (warnings_.size() < kMostWarnings && std::ranges::count(warnings_, text) == 0) warnings_.push_back(text);
  }
  if (judged.verdict == Verdict::pass && judged.power) {
    power_ = weaker(power_.value_or(*judged.power), *judged.power);
    for (const Named<Stage>& stage : judged.checked) checked_.insert(stage.known().value());
    if (standing_doubt_ && standing_doubt_->code != Reason::missing_data) standing_doubt_.reset();
  } else if (judged.verdict != Verdict::fail &&
             !(power_ && std::ranges::all_of(judged.steps, &StepScalars::skipped) && !judged.steps.empty())) {
    const std::string why = judged.reason.empty() ? "no gradient had a balance" : judged.reason;
    standing_doubt_ = {judged.reason_code.known().value_or(Reason::nothing_compared), list_steps(steps) + ": " + why};
    if (doubted_++ == 0) first_doubt_ = standing_doubt_;
  }
}

Judgement SampleJudge::judgement(Index taken) const {
  Judgement all = shown_;
  all.samples = samples_;
  all.findings = findings_;
  all.warnings = warnings_;
  if (count_ > 0) {
    Index steps = 0;
    for (const Sample& sample : samples_) steps += sample.steps;
    const Index last = samples_.back().last_step;
    all.notes.insert(all.notes.begin(), fmt::format("{} sampled, up to step {}{}; the others are unchecked",
                                                    rules::with_verb(steps, "step", "was", "were"), last,
                                                    taken > last ? fmt::format(" of {}", taken) : ""));
  }
  if (!findings_.empty()) return all;
  const Doubt nothing = NoVerdict{Reason::nothing_compared, "no step was sampled"};
  for (const Doubt& doubt :
       {standing_doubt_, power_ ? Doubt() : nothing, seen_.idle_optimizer(), seen_.zero_gradients()}) {
    if (!doubt) continue;
    all.withhold(*doubt);
    return all;
  }
  all.power = power_;
  all.checked.assign(checked_.begin(), checked_.end());
  std::erase_if(all.unchecked, [&](const Unchecked& one) { return checked_.contains(one.stage.known().value()); });
  if (first_doubt_)
    all.warnings.push_back(fmt::format("{} got no verdict, as in {}", counted(doubted_, "sample"), first_doubt_->text));
  return all;
}

}  // namespace gradparity::diagnose
