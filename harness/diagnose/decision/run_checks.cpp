#include "harness/diagnose/decision/run_checks.h"

#include <algorithm>

#include "harness/core/text.h"
#include "harness/diagnose/decision/root_cause.h"
#include "harness/diagnose/rules/rule.h"

namespace gradparity::diagnose::decision {
namespace {

Finding never_trained_again(const Step& step, Index skips) {
  Finding finding{.cause = Cause::non_finite};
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

Doubt aborted(const Step& step) {
  const auto ranks = step.aborted();
  if (ranks.empty()) return std::nullopt;
  return NoVerdict{Reason::step_aborted, fmt::format("step {} ended early on {}: {}", step.number(), list_ranks(ranks),
                                                     *step.records()[ranks[0]].aborted)};
}

void StepsSeen::add(const Step& step, const Overrides& overrides) {
  if (steps_.empty()) {
    for (const capture::Record& record : step.records())
      never_stepped_.insert(record.params_not_stepped.begin(), record.params_not_stepped.end());
  }
  std::erase_if(never_stepped_, [&](const std::string& name) {
    return !step.was_not_stepped(name) || overrides.ignores(key_of(Kind::grad, name));
  });
  for (const std::string& key : step.is_launched() ? step.contributed() : Strings{}) {
    const auto is_nonzero = [](const capture::Contributed& each) {
      const capture::Sketch& sketch = *each.contribution->entry.sketch;
      return sketch.peak > 0 || sketch.nans + sketch.infinities > 0;
    };
    has_shown_[key] |= overrides.ignores(key) || std::ranges::any_of(step.contributions(key), is_nonzero);
  }
  steps_.push_back(step.number());
  asked_ = step.first().last_step;
  loop_ended_ = std::ranges::all_of(step.records(), &capture::Record::ended_early);
}

Doubt StepsSeen::ended_early(const char* who, const StepsSeen& other) const {
  const Index last = steps_.back();
  // A loop that ran out of data did so in the other run too.
  if (!asked_ || *asked_ <= last || (loop_ended_ && other.steps_.back() <= last)) return std::nullopt;
  return NoVerdict{Reason::ended_early,
                   fmt::format("the {} was asked to record up to step {}, but ends with step {}; see why it stopped",
                               who, *asked_, last)};
}

Doubt StepsSeen::idle_optimizer() const {
  if (never_stepped_.empty()) return std::nullopt;
  return NoVerdict{
      Reason::optimizer_idle,
      fmt::format(
          "the optimizer of {}, such as {}, did not step in {}; record more steps or later ones, or --ignore their "
          "gradients",
          counted(never_stepped_.size(), "parameter"), *never_stepped_.begin(), list_steps(steps_))};
}

Doubt StepsSeen::zero_gradients() const {
  Strings names;
  for (const auto& [key, has_shown] : has_shown_) {
    if (!has_shown) names.push_back(capture::name_in(key));
  }
  if (names.empty()) return std::nullopt;
  return NoVerdict{
      Reason::gradients_stay_zero,
      fmt::format("{} exactly zero in {}, so a fault in them could not show: {}. Record later steps, as `check "
                  "--start` and `record --start` do; if they never get one, freeze or --ignore them",
                  rules::with_verb(names.size(), "gradient", "was", "were"), list_steps(steps_),
                  in_words(names, "and", 6))};
}

Doubt ended_early(const StepsSeen& reference, const StepsSeen& candidate) {
  if (Doubt why = candidate.ended_early("candidate", reference)) return why;
  const Index last = candidate.steps().back(), theirs = reference.steps().back();
  if (theirs < last) return reference.ended_early("reference", candidate);
  if (theirs == last || candidate.says_where_it_ends()) return std::nullopt;
  return NoVerdict{
      Reason::ended_early,
      fmt::format("the candidate ends with step {}, before the reference does, and its header has no last_step to say "
                  "that it was intended to; record the same steps in both, or remove the reference's later ones",
                  last)};
}

void UnmatchedScalerSkips::add(const Step& reference, const std::shared_ptr<const Step>& candidate) {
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

Index UnmatchedScalerSkips::explicable() const {
  return static_cast<Index>(std::ceil(std::log2(terms_)) + margin::kSpareSkips);
}

std::optional<Finding> UnmatchedScalerSkips::finding() const {
  if (since_last_update_ <= explicable()) return std::nullopt;
  return never_trained_again(*first_, since_last_update_);
}

Doubt UnmatchedScalerSkips::doubt() const {
  if (all_ <= explicable() && since_last_update_ == 0) return std::nullopt;
  return NoVerdict{
      Reason::loss_scaler_skips,
      fmt::format("the candidate's loss scaler skipped {} that the reference took{}", counted(all_, "step"),
                  since_last_update_ == 0 ? ", which is more than sharding explains; start both at a lower loss scale"
                                          : ", and the capture ends before it steps again; record more steps")};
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

Doubt UnseenClip::doubt() const {
  if (!met_ || largest_ > met_->second) return std::nullopt;
  return NoVerdict{
      Reason::read_after_clip,
      fmt::format(
          "in step {} both runs' gradients have a norm of {:g}, as if they were read after a clip, which hides any "
          "common factor; record them before it with before_clipping(), or log the clip's own grad_norm in both runs",
          met_->first, met_->second)};
}

}  // namespace gradparity::diagnose::decision
