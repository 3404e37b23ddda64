// A mean of means: each rank or microbatch has the same weight, whatever its number of tokens.

#include "harness/diagnose/rules/rule.h"
#include "harness/noise/model.h"

namespace gradparity::diagnose::rules {
namespace {

// Wrong weights are there from the first gradient on. A backward pass that starts right and goes wrong has another
// cause.
bool goes_wrong_later(const Activations& backward, double skew) {
  if (!backward.in_order || failing(backward.tensors).empty()) return false;
  const Comparison& first = backward.tensors.front();
  return first.ok && !first.negligible() && first.error() < margin::kLeastOfSkew * skew;
}

}  // namespace

// The run adds its microbatches' gradients up as they are, so one device must give them all the same weight.
Answer unequal_shares(const Question& asked) {
  const std::vector<capture::Microbatch>& all = asked.evidence.reference().first().microbatches;
  if (all.empty() || !asked.evidence.is_made_for_candidate() || asked.evidence.overflowed()) return std::nullopt;
  // Of the two ranks that are furthest apart in one microbatch.
  std::map<int, std::vector<capture::Microbatch>> by_number;
  for (const capture::Microbatch& each : all) by_number[each.microbatch].push_back(each);
  capture::Microbatch least, most;
  for (const auto& [number, ranks] : by_number) {
    const auto [low, high] = std::ranges::minmax(ranks, {}, &capture::Microbatch::weight);
    if (high.weight / low.weight > most.weight / least.weight) std::tie(least, most) = std::pair(low, high);
  }
  const double ratio = most.weight / least.weight;
  // A loop may also weigh its ranks' gradients after the backward pass, and then they match.
  if (!(ratio > 1 + margin::kUnequalShares) || !asked.balance().failing().empty()) return std::nullopt;

  const bool by_terms = least.terms > 0 && std::abs(most.terms / least.terms / ratio - 1) < margin::kUnequalShares;
  const bool one_each = std::ranges::all_of(all, [](const capture::Microbatch& each) { return each.microbatch == 0; });
  const auto name = [&](const capture::Microbatch& each) {
    return (one_each ? "" : fmt::format("microbatch {} of ", each.microbatch)) +
           fmt::format("data rank {}", each.data_rank);
  };
  Finding finding{.cause = Cause::loss_weighting, .tensors = {key_of(Kind::loss)}, .evidence = {{"ratio", ratio}}};
  finding.message = by_terms ? "the loss is a mean of means: every rank counts the same, whatever its tokens"
                             : "the terms of the loss count for more on some ranks than on others";
  finding.notes.push_back(
      fmt::format("a term of {} counts {:.4g} times as much as one of {}; on one device all count "
                  "the same",
                  name(least), ratio, name(most)));
  if (by_terms) finding.notes.push_back(fmt::format("they have {} and {} terms", least.terms, most.terms));
  return finding;
}

Answer loss_weighting(const Question& asked) {
  const Evidence& evidence = asked.evidence;
  const LossEvidence& loss = evidence.loss;
  if (!loss.reweighted || evidence.overflowed()) return std::nullopt;
  if (goes_wrong_later(evidence.backward, loss.reweighted->skew)) return std::nullopt;
  Moments pooled;
  std::vector<double> errors;
  double measured = 0;
  for (const Comparison& tensor : evidence.gradients) {
    if (tensor.overridden) continue;
    pooled += tensor.direct;
    measured = std::hypot(measured, tensor.observed.noise.value_or(0), tensor.observed.repeat);
    if (!tensor.negligible()) errors.push_back(tensor.error());
  }
  const double error = pooled.distance() / pooled.baseline(), skew = loss.reweighted->skew;
  // Two correct runs are some 1.4 times the noise apart, which varies little over all tensors together.
  const double assumed = margin::kAboveAssumed * evidence.noise.assumed().limit;
  const double noise = (evidence.measured() ? 0 : assumed) + margin::kAboveMeasured * measured / pooled.baseline() +
                       evidence.noise.drift();
  // Tokens' gradients are nearly unrelated, so wrong weights give most tensors an error of about their skew. A far
  // larger error, or one in a few tensors, has another cause. One within the tensors' bounds counts if it is above the
  // noise and as large as predicted.
  const bool differ = !failing(evidence.gradients).empty() || (error > noise && error > margin::kLeastOfSkew * skew);
  if (!differ || !(error <= margin::kMostOfSkew * (skew + noise)) ||
      noise::median(errors) < margin::kMedianOfError * error)
    return std::nullopt;

  Finding finding{.cause = Cause::loss_weighting, .tensors = {key_of(Kind::loss)}};
  const char* part = loss.reweighted->microbatches ? "microbatch" : "rank";
  finding.message = fmt::format("the loss is a mean of means: every {} counts the same, whatever its tokens", part);
  finding.notes.push_back(
      fmt::format("the loss is {:.7g}; weighted by tokens it is {:.7g}, and the reference's is {:.7g}", *loss.combined,
                  loss.reweighted->loss, *loss.expected));
  finding.notes.push_back(fmt::format("the tokens' shares of the loss are off by {}, and the gradients by {}",
                                      scientific(skew), scientific(error)));
  finding.evidence = {{"loss", *loss.combined},
                      {"weighted_loss", loss.reweighted->loss},
                      {"reference_loss", *loss.expected},
                      {"error", error}};
  return finding;
}

}  // namespace gradparity::diagnose::rules
