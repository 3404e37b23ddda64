#include "harness/diagnose/judge.h"

#include <algorithm>

#include "harness/diagnose/decision/audits.h"
#include "harness/diagnose/decision/differences.h"
#include "harness/diagnose/decision/pinned_reference.h"
#include "harness/diagnose/resume.h"
#include "harness/diagnose/step_judge.h"

namespace gradparity::diagnose {
namespace {

using capture::Capture;

bool has_sketches(const Capture* capture) {
  const auto sketched = [&](Index number) { return capture->step(number)->has_sketches(); };
  return capture != nullptr && std::ranges::any_of(capture->steps(), sketched);
}

// Throws InputError for a pattern that fits no key of these captures.
Overrides checked_overrides(const std::vector<const Capture*>& captures, const std::vector<Override>& list) {
  return {list, list.empty() ? std::set<std::string>{} : decision::overridable_keys(captures)};
}

// A run that left no whole capture has one that says why.
Doubt why_unrecorded(const Capture& capture) {
  if (capture.steps().empty()) return std::nullopt;
  const auto why = capture.first_step()->first().unrecorded;
  if (!why) return std::nullopt;
  return NoVerdict{value_named<Reason>(why->code).value_or(Reason::run_failed), why->text};
}

bool is_made_for(const Capture& reference, const Capture& candidate) {
  if (reference.steps().empty() || candidate.steps().empty()) return false;
  const auto made_for = reference.first_step()->first().made_for;
  return made_for && made_for == candidate.first_step()->first().run;
}

Judgement judge_steps(const Capture* reference, const Capture& candidate, const JudgeOptions& options,
                      const Overrides& overrides) {
  const std::array captures{reference, &candidate, options.truth, options.repeat};
  StepJudge judge({.has_reference = reference != nullptr,
                   .has_truth = options.truth != nullptr,
                   .has_repeat = options.repeat != nullptr,
                   .sketched = reference != nullptr && std::ranges::any_of(captures, has_sketches),
                   .overrides = overrides});
  std::vector<Index> numbers;
  std::ranges::set_union(reference != nullptr ? reference->steps() : std::vector<Index>{}, candidate.steps(),
                         std::back_inserter(numbers));
  for (Index number : numbers) {
    const auto step_of = [&](const Capture* run) {
      return run != nullptr && run->has(number) ? run->step(number) : nullptr;
    };
    judge.add({step_of(reference), step_of(&candidate), step_of(options.truth), step_of(options.repeat)});
  }
  return judge.finish();
}

}  // namespace

Judgement judge(const Capture& reference, const Capture& candidate, const JudgeOptions& options) {
  if (const Doubt why = why_unrecorded(candidate)) return Judgement::without_verdict(*why);
  if (Doubt why = why_unrecorded(reference)) {
    if (why->code != Reason::interrupted) why->code = Reason::no_reference;
    return decision::without_reference(judge(candidate, options.overrides), *why);
  }
  const Overrides overrides = checked_overrides({&reference, &candidate}, options.overrides);
  const auto compare = [&](const Capture& a, const Capture& b) { return judge_steps(&a, b, options, overrides); };
  if (resumes(candidate, reference)) return judge_resume(reference, candidate, overrides, compare);
  Judgement compared = compare(reference, candidate);
  const bool is_pinned = is_made_for(reference, candidate);
  if (is_pinned) {
    Judgement alone = judge_steps(nullptr, candidate, {}, overrides);
    compared = decision::with_pinned_reference(std::move(alone), std::move(compared), reference, candidate);
  } else if (is_made_for(candidate, reference)) {
    compared = decision::with_baseline(judge_steps(nullptr, candidate, {}, overrides), std::move(compared), candidate);
  }
  decision::add_audits(candidate, is_pinned ? &reference : nullptr, overrides, compared);
  if (!reference.steps().empty() && !candidate.steps().empty()) {
    decision::add_differences(*reference.first_step(), *candidate.first_step(), compared);
  }
  return compared;
}

Judgement judge(const Capture& candidate, const std::vector<Override>& overrides) {
  if (const Doubt why = why_unrecorded(candidate)) return Judgement::without_verdict(*why);
  const Overrides checked = checked_overrides({&candidate}, overrides);
  Judgement alone = judge_steps(nullptr, candidate, {}, checked);
  decision::add_audits(candidate, nullptr, checked, alone);
  return alone;
}

}  // namespace gradparity::diagnose
