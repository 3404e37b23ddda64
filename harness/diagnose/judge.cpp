#include "harness/diagnose/judge.h"

#include <algorithm>
#include <fmt/ranges.h>

#include "harness/core/error.h"
#include "harness/diagnose/root_cause.h"
#include "harness/diagnose/summary.h"

namespace gradparity::diagnose {
namespace {

using capture::Capture;

std::shared_ptr<const Step> step_of(const Capture* capture, Index number) {
  return capture != nullptr && capture->has(number) ? capture->step(number) : nullptr;
}

std::string span_of_steps(const Capture& capture) {
  const auto steps = capture.steps();
  if (steps.empty()) return "none";
  return steps.size() == 1 ? fmt::format("step {}", steps[0])
                           : fmt::format("steps {} to {}", steps.front(), steps.back());
}

Overrides check_overrides(const Capture& reference, const Capture& candidate, const std::vector<Override>& list) {
  std::set<std::string> keys;
  for (const Capture* capture : {&reference, &candidate}) {
    for (Index number : list.empty() ? std::vector<Index>{} : capture->steps()) {
      const auto step = capture->step(number);
      keys.insert(step->keys().begin(), step->keys().end());
    }
  }
  return {list, keys};
}

void check_companion(const Capture* companion, const char* flag, const Step& reference) {
  const auto step = step_of(companion, reference.number());
  if (companion == nullptr || reference.keys("grad").empty()) return;
  const auto shared = [&](const std::string& key) {
    return whole_field(step.get(), key, reference.shape(key)).has_value();
  };
  if (std::ranges::any_of(reference.keys("grad"), shared)) return;
  throw InputError(
      "{}: this capture has none of the reference's gradients for step {}; record the same model and steps, or leave "
      "it out",
      flag, reference.number());
}

// Why a step cannot be compared at all.
std::string unusable(const Step& reference, const Step& candidate) {
  if (const auto ranks = reference.aborted(); !ranks.empty() && reference.keys("grad").empty()) {
    return fmt::format("the reference ended early in step {}: {}", reference.number(),
                       *reference.records()[ranks[0]].aborted);
  }
  for (const char* kind : {"param", "grad"}) {
    for (const std::string& key : reference.keys(kind)) {
      if (!TensorView(reference, key).complete()) return fmt::format("no rank of the reference holds all of {}", key);
    }
  }
  const bool skipped = !reference.skipped().empty() || !candidate.skipped().empty();
  if (reference.keys("grad").empty() && !skipped)
    return fmt::format("the reference has no gradient in step {}", reference.number());
  const bool nothing =
      candidate.keys("grad").empty() && candidate.keys("param").empty() && candidate.aborted().empty() &&
      std::ranges::all_of(reference.keys("grad"), [&](const auto& key) { return candidate.pieces(key).empty(); });
  return nothing && !skipped
             ? fmt::format("the candidate has no gradient and no parameter in step {}", candidate.number())
             : "";
}

// Why a difference in this step would say nothing of the candidate.
std::string unsound(const Evidence& evidence) {
  for (const Comparison* tensor : evidence.all()) {
    if (tensor->key.starts_with("clipped/") || std::isfinite(tensor->direct.bb) || !std::isfinite(tensor->direct.aa))
      continue;
    if (tensor->key.starts_with("updated/") && compare::find_non_finite(tensor->candidate())) continue;
    return fmt::format("the reference has a NaN or an infinity in {} in step {}, and the candidate has none",
                       tensor->key, evidence.step());
  }
  // Where the reference's own replicas disagree, there is no telling which is right.
  for (const Comparison& tensor : evidence.gradients) {
    if (evidence.reference().ranks() == 1 ||
        spread_of(TensorView(evidence.reference(), tensor.key)) <= tensor.allowed_spread)
      continue;
    return fmt::format("the reference's own replicas of {} disagree in step {}; inspect it", tensor.key,
                       evidence.step());
  }
  return "";
}

class Trial {
 public:
  Trial(const Capture& reference, const Capture& candidate, const JudgeOptions& options)
      : reference_(reference),
        candidate_(candidate),
        options_(options),
        overrides_(check_overrides(reference, candidate, options.overrides)) {
    result_.overrides = overrides_.list();
  }

  Judgement run() {
    std::vector<Index> steps;
    std::ranges::set_intersection(reference_.steps(), candidate_.steps(), std::back_inserter(steps));
    const std::string spans =
        fmt::format("the reference has {} and the candidate {}", span_of_steps(reference_), span_of_steps(candidate_));
    if (steps.empty()) result_.reason = "the captures have no step in common: " + spans;
    if (!steps.empty() && reference_.steps() != candidate_.steps())
      result_.notes.push_back(spans + "; only the common steps were compared");
    for (Index number : steps) {
      if (!judge_step(number)) break;
    }
    summary_.finish();
    if (!result_.findings.empty()) {
      result_.verdict = Verdict::fail;
      result_.reason.clear();
    } else if (result_.reason.empty() && !result_.power) {
      result_.reason =
          "no gradient could be compared: each is zero, lost in rounding, left out, or from a step that a loss scaler "
          "skipped";
    } else if (result_.reason.empty()) {
      result_.verdict = Verdict::pass;
    }
    if (result_.verdict != Verdict::pass) result_.power.reset();
    if (options_.truth != nullptr && result_.bounds == "dtype" && compute_is_coarse_) {
      result_.notes.emplace_back("the truth does not measure this run's rounding, so the bounds come from the dtype");
    }
    return std::move(result_);
  }

 private:
  Sides sides_of(Index number) const {
    return {step_of(&reference_, number), step_of(&candidate_, number), step_of(options_.truth, number),
            step_of(options_.repeat, number)};
  }

  // Returns whether later steps can still be compared.
  bool judge_step(Index number) {
    const Sides sides = sides_of(number);
    result_.reason = unusable(*sides.reference, *sides.candidate);
    if (!result_.reason.empty()) return false;
    if (history_.steps == 0) {
      check_companion(options_.truth, "--truth", *sides.reference);
      check_companion(options_.repeat, "--repeat", *sides.reference);
      history_.previous = candidate_.has(number - 1) ? candidate_.step(number - 1) : step_of(&reference_, number - 1);
      compute_is_coarse_ = compare::compute_dtype(*sides.reference) != DType::fp64;
    }
    const bool recorded = !sides.reference->keys("updated").empty() && !sides.candidate->keys("updated").empty();
    const auto evidence = gather_evidence(sides, recorded ? Sides{} : sides_of(number + 1), history_, overrides_);
    if (out_of_step_ && !failing(evidence->state).empty() && !history_.failed) {
      result_.notes.push_back(
          fmt::format("from step {} on nothing was compared: a loss scaler skipped a step in one run alone", number));
      return false;
    }
    if (!history_.failed) {
      result_.reason = unsound(*evidence);
      if (result_.reason.empty()) result_.findings = find_causes(*evidence);
      if (result_.reason.empty()) result_.reason = evidence->distrust;
    }
    summary_.add(*evidence);
    remember(*evidence, history_);
    history_.failed = !result_.findings.empty();
    out_of_step_ = out_of_step_ || sides.reference->skipped().empty() != sides.candidate->skipped().empty();

    if (const auto ranks = sides.candidate->aborted(); !ranks.empty()) {
      result_.reason = fmt::format("step {} ended early on {}: {}", number, list_ranks(ranks),
                                   *sides.candidate->records()[ranks[0]].aborted);
      if (history_.failed) result_.notes.push_back(result_.reason);
    }
    return result_.reason.empty();
  }

  const Capture &reference_, &candidate_;
  const JudgeOptions& options_;
  Overrides overrides_;
  Judgement result_;
  Summary summary_{result_};
  History history_;
  bool out_of_step_ = false, compute_is_coarse_ = false;
};

}  // namespace

Judgement judge(const Capture& reference, const Capture& candidate, const JudgeOptions& options) {
  return Trial(reference, candidate, options).run();
}

}  // namespace gradparity::diagnose
