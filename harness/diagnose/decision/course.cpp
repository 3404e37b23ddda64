#include "harness/diagnose/decision/course.h"

#include <algorithm>

#include "harness/diagnose/decision/root_cause.h"
#include "harness/diagnose/evidence/balance.h"
#include "harness/diagnose/rules/shared/alone.h"

namespace gradparity::diagnose::decision {
namespace {

using capture::Capture;

std::string died(const Capture& run, const char* who, const Capture& other) {
  const Index last = run.steps().back();
  const auto step = run.step(last);
  const auto asked = step->first().last_step;
  // A loop that ran out of data did so in the other run too.
  const bool by_itself = std::ranges::all_of(step->records(), &capture::Record::ended_early) && !other.has(last + 1);
  if (!asked || *asked <= last || by_itself) return "";
  return fmt::format("the {} was asked to record up to step {}, but ends with step {}; see why it stopped", who, *asked,
                     last);
}

Finding never_trained_again(const Step& step, Index skips) {
  Finding finding{.cause = "non_finite"};
  for (const std::string& key : step.keys(Kind::grad)) {
    const auto values = whole_values(&step, key, step.shape(key));
    const auto found = values ? rules::first_non_finite(key, *values->terms[0].tensor, nullptr) : std::nullopt;
    if (!found) continue;
    finding = *found;
    finding.notes.insert(finding.notes.begin(), finding.message);
    break;
  }
  finding.message = fmt::format("the loss scaler skipped {} that the reference took, and never stepped again",
                                counted(skips, "step"));
  return complete(std::move(finding), step, Stage::gradients);
}

}  // namespace

std::string span_of_steps(const Capture& capture) {
  const auto steps = capture.steps();
  if (steps.empty()) return "none";
  return steps.size() == 1 ? fmt::format("step {}", steps[0])
                           : fmt::format("steps {} to {}", steps.front(), steps.back());
}

Overrides check_overrides(const std::vector<const Capture*>& captures, const std::vector<Override>& list) {
  std::set<std::string> keys;
  for (const Capture* capture : captures) {
    for (Index number : list.empty() ? std::vector<Index>{} : capture->steps()) {
      const auto step = capture->step(number);
      keys.insert(step->keys().begin(), step->keys().end());
      for (const std::string& key : step->contributed()) keys.insert({key, balance_key(key)});
    }
  }
  return {list, keys};
}

std::string aborted(const Step& step) {
  const auto ranks = step.aborted();
  if (ranks.empty()) return "";
  return fmt::format("step {} ended early on {}: {}", step.number(), list_ranks(ranks),
                     *step.records()[ranks[0]].aborted);
}

std::string cut_short(const Capture& reference, const Capture& candidate) {
  if (std::string why = died(candidate, "candidate", reference); !why.empty()) return why;
  const Index last = candidate.steps().back();
  if (!reference.has(last + 1))
    return candidate.has(reference.steps().back() + 1) ? died(reference, "reference", candidate) : "";
  if (candidate.step(last)->first().last_step) return "";
  return fmt::format(
      "the candidate ends with step {}, before the reference does, and its header has no last_step to say that it was "
      "meant to; record the same steps in both, or remove the reference's later ones",
      last);
}

std::string cut_short(const Capture& alone) { return died(alone, "run", alone); }

std::string idle_optimizer(const Capture& run, const Overrides& overrides) {
  std::set<std::string> idle;
  const auto first = run.step(run.steps().front());
  for (const capture::Record& record : first->records()) idle.insert(record.waiting.begin(), record.waiting.end());
  std::erase_if(idle, [&](const std::string& name) { return overrides.ignores(key_of(Kind::grad, name)); });
  for (Index number : idle.empty() ? std::vector<Index>{} : run.steps()) {
    const auto step = run.step(number);
    std::erase_if(idle, [&](const std::string& name) { return !step->is_waiting(name); });
  }
  if (idle.empty()) return "";
  return fmt::format(
      "the optimizer of {}, such as {}, did not step in {}; record more steps or later ones, or --ignore their "
      "gradients",
      counted(idle.size(), "parameter"), *idle.begin(), span_of_steps(run));
}

void LoneSkips::add(const Step& reference, const std::shared_ptr<const Step>& candidate) {
  terms_ =
      std::max(terms_, candidate->mesh().size(&Axis::splits_tokens) * std::max<double>(candidate->microbatches(), 1));
  if (candidate->skipped().empty()) {
    since_last_update_ = 0;
    first_.reset();
  } else if (reference.skipped().empty()) {
    if (since_last_update_++ == 0) first_ = candidate;
    ++all_;
  }
}

Index LoneSkips::explicable() const { return static_cast<Index>(std::ceil(std::log2(terms_)) + margin::kSpareSkips); }

std::optional<Finding> LoneSkips::finding() const {
  if (since_last_update_ <= explicable()) return std::nullopt;
  return never_trained_again(*first_, since_last_update_);
}

std::string LoneSkips::doubt() const {
  if (all_ <= explicable() && since_last_update_ == 0) return "";
  return fmt::format("the candidate's loss scaler skipped {} that the reference took{}", counted(all_, "step"),
                     since_last_update_ == 0
                         ? ", which is more than sharding explains; start both at a lower loss scale"
                         : ", and the capture ends before it steps again; record more steps");
}

void UnseenClip::add(const Evidence& evidence, const Coverage& coverage) {
  if (coverage.set_aside.contains(Stage::gradients)) return;
  const ClipEvidence& clipping = evidence.clipping;
  if (!clipping.threshold_met) largest_ = std::fmax(largest_, clipping.norm);
  if (!clipping.hides_scale() || met_) return;
  // A second step at the same threshold is no chance either.
  if (clipping.clip_shown || !suggested_.insert(*clipping.threshold_met).second)
    met_ = {evidence.step(), *clipping.threshold_met};
}

std::string UnseenClip::doubt() const {
  if (!met_ || largest_ > met_->second) return "";
  return fmt::format(
      "in step {} both runs' gradients have a norm of {:g}, as if they were read after a clip, which hides any common "
      "factor; record them before it with before_clipping(), or log the clip's own grad_norm in both runs",
      met_->first, met_->second);
}

}  // namespace gradparity::diagnose::decision
