#include "harness/diagnose/decision/doubts.h"

#include <algorithm>
#include <fmt/format.h>

#include "harness/capture/view.h"
#include "harness/core/error.h"
#include "harness/diagnose/decision/power.h"

namespace gradparity::diagnose::decision {
namespace {

Doubt too_far(const char* who, const std::string& what, double noise) {
  return NoVerdict{Reason::baseline_mismatch,
                   fmt::format("the {}'s {} {} from the reference's, which is more than "
                               "rounding; record both from the same code, weights and "
                               "data, and if they already are, repeat it in a higher precision",
                               who, what, scientific(noise))};
}

// The finding may be of gradients that cancel exactly: they are that small in both runs, and no truth resolves them.
bool is_of_residue(const Evidence& evidence, const Finding& finding) {
  const std::array causes{Cause::missing_gradient, Cause::wrong_scale, Cause::double_reduction, Cause::unexplained};
  const auto is_residue = [&](const std::string& key) {
    const auto tensor = std::ranges::find(evidence.gradients, key, &Comparison::key);
    if (tensor == evidence.gradients.end() || !tensor->tensor->layout().complete || tensor->overridden) return false;
    const noise::Observation& seen = tensor->observed;
    return (!seen.noise || *seen.noise >= margin::kAllResidue * seen.size) &&
           evidence.noise.may_be_residue(seen.size + tensor->distance, seen.elements, evidence.loss.expected_tokens);
  };
  return std::ranges::count(causes, finding.cause.known().value()) > 0 && !finding.tensors.empty() &&
         std::ranges::all_of(finding.tensors, is_residue);
}

// Runs share their distance from a far truth for as long as they round alike, which ends when their weights drift
// apart. A finding that gives only a place may then be of rounding, if no gradient differs by more than that distance.
bool is_within_far_truth(const Evidence& evidence, const Coverage& coverage, const Finding& finding) {
  const bool is_place = finding.cause == Cause::backward_divergence ||
                        (finding.cause == Cause::unexplained && finding.stage == Stage::gradients);
  const auto is_within = [&](const Comparison* tensor) {
    return tensor->replicas_agree() && tensor->distance <= evidence.far_by.at(tensor->key);
  };
  return is_place && !finding.tensors.empty() && evidence.truth == Truth::far && evidence.history.steps > 0 &&
         evidence.noise.drift() > 0 &&
         std::ranges::all_of(failing(coverage.admitted(evidence, Stage::gradients)), is_within);
}

}  // namespace

Doubt missing_data(const Step& reference, const Step& candidate) {
  const Strings& gradients = reference.keys(Kind::grad);
  for (const Step* step : {&candidate, &reference}) {
    if (Doubt doubt = misread_axis(*step)) return doubt;
  }
  if (const auto ranks = reference.aborted(); !ranks.empty() && gradients.empty()) {
    return NoVerdict{Reason::step_aborted, fmt::format("the reference ended early in step {}: {}", reference.number(),
                                                       *reference.records()[ranks[0]].aborted)};
  }
  for (Kind kind : {Kind::param, Kind::grad}) {
    for (const std::string& key : reference.keys(kind)) {
      if (!capture::TensorView(reference, key).complete())
        return NoVerdict{Reason::missing_data, fmt::format("no rank of the reference holds all of {}", key)};
    }
  }
  if (!reference.skipped().empty() || !candidate.skipped().empty()) return std::nullopt;
  if (gradients.empty())
    return NoVerdict{Reason::missing_data, fmt::format("the reference has no gradient in step {}", reference.number())};
  const bool nothing = candidate.keys(Kind::grad).empty() && candidate.keys(Kind::param).empty() &&
                       candidate.aborted().empty() &&
                       std::ranges::all_of(gradients, [&](const auto& key) { return candidate.pieces(key).empty(); });
  if (!nothing) return std::nullopt;
  return NoVerdict{Reason::missing_data,
                   fmt::format("the candidate has no gradient and no parameter in step {}", candidate.number())};
}

Doubt drift_after_skips(const Evidence& evidence) {
  if (evidence.history.unmatched_skips == 0 || evidence.history.failed || failing(evidence.state).empty())
    return std::nullopt;
  return NoVerdict{
      Reason::loss_scaler_skips,
      fmt::format(
          "by step {} the weights have come further apart than is usual after a step that a loss scaler skipped in one "
          "run alone; start both at a lower loss scale",
          evidence.step())};
}

Doubt reference_is_invalid(const Evidence& evidence, const Coverage& coverage) {
  for (const Comparison* tensor : coverage.admitted(evidence)) {
    if (tensor->kind() == Kind::clipped || std::isfinite(tensor->direct.bb) || !std::isfinite(tensor->direct.aa))
      continue;
    if (tensor->kind() == Kind::updated && tensor->tensor->first_non_finite(tensor->worst, nullptr)) continue;
    return NoVerdict{Reason::reference_invalid,
                     fmt::format("the reference has a NaN or an infinity in {} in step {}, and the candidate has none",
                                 tensor->key, evidence.step())};
  }
  // Where the reference's own replicas disagree, there is no telling which is right.
  for (const Comparison* tensor : coverage.admitted(evidence, Stage::gradients)) {
    const Tensor& theirs = *tensor->reference.terms[0].tensor;
    if (compare::spread(theirs) <= tensor->allowed_spread || theirs.layout().distinct.size() == 1) continue;
    return NoVerdict{Reason::reference_invalid,
                     fmt::format("the reference's own replicas of {} disagree in step {}; inspect it", tensor->key,
                                 evidence.step())};
  }
  return std::nullopt;
}

Doubt may_be_rounding(const Evidence& evidence, const Coverage& coverage, const std::vector<Finding>& findings) {
  if (findings.size() != 1) return std::nullopt;
  if (findings[0].stage == Stage::gradients && is_of_residue(evidence, findings[0])) {
    return NoVerdict{
        Reason::may_be_rounding,
        fmt::format(
            "in step {} {} differs, but is no larger than what rounding leaves of a gradient that cancels; use more or "
            "longer samples",
            evidence.step(), findings[0].tensors[0])};
  }
  if (is_within_far_truth(evidence, coverage, findings[0])) {
    return NoVerdict{
        Reason::may_be_rounding,
        fmt::format(
            "in step {} {} differs, but the weights have drifted apart, and the two runs' gradients are nearer to each "
            "other than the reference's are to the truth's; check fewer steps, or use a higher precision",
            evidence.step(), findings[0].tensors[0])};
  }
  if (findings[0].cause != Cause::unexplained) return std::nullopt;
  if (!evidence.noise.rounding().narrow() || evidence.history.steps == 0) return std::nullopt;
  const Selection suspects = failing(coverage.admitted(evidence, Stage::gradients));
  if (suspects.size() != 1 || findings[0].tensors != Strings{suspects[0]->key}) return std::nullopt;
  const Comparison& gradient = *suspects[0];
  if (!gradient.replicas_agree() || gradient.distance <= gradient.allowed ||
      !(gradient.distance <= margin::kNearMiss * gradient.allowed))
    return std::nullopt;
  return NoVerdict{Reason::may_be_rounding, fmt::format("in step {} {} alone is just past its bound ({} against {}), "
                                                        "after steps in which it matched, and no rule fits; "
                                                        "repeat it in a higher precision",
                                                        evidence.step(), gradient.key, scientific(gradient.error()),
                                                        scientific(gradient.bound()))};
}

Doubt baseline_mismatch(const Evidence& evidence, const Coverage& coverage) {
  const noise::Typical& typical = evidence.noise.typical();
  const double most = evidence.noise.most_credible(evidence.step());
  if (typical.repeat > most) return too_far("repeat", "gradients are", typical.repeat);
  if (typical.noise > most) return too_far("truth", "gradients are", typical.noise);
  // In a 16-bit type, or after a step, rounding can swamp a single tensor.
  const bool each = !evidence.noise.rounding().narrow() && evidence.step() == 0;
  for (const Comparison* tensor : each ? coverage.admitted(evidence, Stage::gradients) : Selection{}) {
    const noise::Observation& seen = tensor->observed;
    const double limit = most * (seen.size + typical.magnitude * std::sqrt(static_cast<double>(seen.elements)));
    if (tensor->overridden) continue;
    if (seen.repeat > limit) return too_far("repeat", tensor->key + " is", seen.repeat / seen.size);
    if (seen.noise.value_or(0) > limit) return too_far("truth", tensor->key + " is", *seen.noise / seen.size);
  }
  for (const auto& [who, rows] :
       {std::pair("truth", &evidence.rows.truth), std::pair("repeat", &evidence.rows.repeat)}) {
    if (rows->state != RowMatch::State::different) continue;
    return NoVerdict{Reason::baseline_mismatch,
                     fmt::format("the {} saw other samples than the reference; record both from the same data", who)};
  }
  return std::nullopt;
}

Doubt why_no_pass(const Evidence& evidence, const Coverage& coverage, bool first) {
  // Weights that drift apart widen the bounds of the later steps of any run. Those need only stay near the reference.
  const OverallPower overall = overall_power_of(evidence, coverage);
  if (overall.is_too_wide() && (first || !(overall.error <= OverallPower::kAlwaysCaught))) {
    return NoVerdict{
        Reason::tolerance_too_wide,
        fmt::format(
            "in step {} the bounds are so wide that a gradient error of {:.0f}% overall could pass; {}",
            evidence.step(), 100 * overall.power,
            evidence.step() > 0 ? "record fewer steps, or use a higher precision" : "repeat it in a higher precision")};
  }
  std::map<std::string, Scale> scales{{"the gradients", evidence.scale.common},
                                      {"the clipped gradients", evidence.clipping.scale}};
  for (const auto& [rank, scale] : evidence.scale.by_rank)
    scales[fmt::format("the gradients on rank {}", rank)] = scale;
  for (const auto& [what, scale] : scales) {
    if (!scale.in_doubt || evidence.overflowed()) continue;
    return NoVerdict{
        Reason::may_be_rounding,
        fmt::format(
            "in step {} {} are {:.4g} times the reference's, but so noisy, or of so few tokens, that rounding might "
            "explain that; {}",
            evidence.step(), what, scale.factor,
            evidence.runs.truth || evidence.candidate().is_launched()
                ? "repeat it in a higher precision"
                : "give `diff --truth` the reference in a higher precision")};
  }
  for (const Comparison& tensor : evidence.doubtful) {
    const double factor = tensor.direct.fit();
    if (!tensor.rounds_to_factor || evidence.overflowed() ||
        !tensor.explained_by(tensor.reference * factor, std::abs(factor)))
      continue;
    return NoVerdict{Reason::may_be_rounding, fmt::format("in step {} {} is {:.4g} times the reference's, which "
                                                          "rounding can do to a gradient from so few tokens; use more "
                                                          "samples, or a higher precision",
                                                          evidence.step(), tensor.key, factor)};
  }
  if (evidence.clipping.reference_at_odds && !evidence.skipped()) {
    return NoVerdict{
        Reason::reference_invalid,
        fmt::format("in step {} the runs clip differently, and the reference breaks its own threshold; inspect it",
                    evidence.step())};
  }
  return std::nullopt;
}

void check_repeat(const Evidence& evidence) {
  const auto as_candidate = [](const Comparison& tensor) {
    return !tensor.repeat || compare::moments(tensor.tensor->copy(), *tensor.repeat).dd == 0;
  };
  const auto differs = [](const Comparison& tensor) { return tensor.repeat && tensor.direct.dd > 0; };
  if (!std::ranges::any_of(evidence.gradients, differs) || !std::ranges::all_of(evidence.gradients, as_candidate))
    return;
  throw InputError(
      "--repeat: its gradients in step {} are the candidate's, bit for bit, so it cannot measure the reference's "
      "noise; give a second run of the reference, or leave it out",
      evidence.step());
}

}  // namespace gradparity::diagnose::decision
