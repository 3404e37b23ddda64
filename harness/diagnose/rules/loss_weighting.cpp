// A mean of means: each rank or microbatch has the same weight, whatever its number of tokens.

#include <ranges>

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

std::string mean_of_means(bool of_microbatches) {
  return fmt::format("the loss is a mean of means: every {} counts the same, whatever its tokens",
                     of_microbatches ? "microbatch" : "rank");
}

// One backward pass, with the weight that one device would give its gradient, up to a common factor.
struct Pass {
  std::string name;
  double weight = 1, terms = 0;
  bool among_microbatches = false;  // and not only among ranks
};

using Passes = std::vector<Pass>;

// A reference that was made for the run has weighed its passes. Its own loop weighs its microbatches as the run's does,
// so only the ranks of one microbatch are held against each other.
std::vector<Passes> as_the_reference_weighs(const std::vector<capture::Microbatch>& all) {
  const bool one_each = std::ranges::all_of(all, [](const capture::Microbatch& each) { return each.microbatch == 0; });
  std::map<int, Passes> by_number;
  for (const capture::Microbatch& each : all) {
    const std::string within = one_each ? "" : fmt::format("microbatch {} of ", each.microbatch);
    by_number[each.microbatch].push_back(
        {fmt::format("{}data rank {}", within, each.data_rank), each.weight, each.terms});
  }
  const auto groups = std::views::values(by_number);
  return {groups.begin(), groups.end()};
}

// A run may have recorded the factor on the terms of each of its passes.
Passes as_recorded(const Step& step) {
  const bool one_share = step.mesh().size(&Axis::splits_tokens) == 1;
  Passes passes;
  for (const capture::Record& record : step.records()) {
    const std::vector<double>& weights = record.term_weights;
    const std::vector<double> terms = step.values(key_of(Kind::microbatch_tokens), record.rank);
    for (std::size_t i = 0; i < terms.size() && terms.size() == weights.size(); ++i) {
      if (!(terms[i] > 0 && weights[i] > 0)) continue;
      const std::string microbatch = fmt::format("microbatch {}", i), rank = fmt::format("rank {}", record.rank);
      const std::string name = terms.size() == 1 ? rank
                               : one_share       ? microbatch
                                                 : fmt::format("{} of {}", microbatch, rank);
      passes.push_back({name, 1 / weights[i], terms[i], terms.size() > 1});
    }
  }
  return passes;
}

// The two passes of one group whose weights are furthest apart, if any are apart.
std::optional<std::pair<Pass, Pass>> most_unequal(const std::vector<Passes>& groups) {
  std::optional<std::pair<Pass, Pass>> found;
  double widest = 1 + margin::kUnequalShares;
  for (const Passes& group : groups) {
    if (group.empty()) continue;
    const auto [least, most] = std::ranges::minmax(group, {}, &Pass::weight);
    if (!(most.weight / least.weight > widest)) continue;
    widest = most.weight / least.weight;
    found = {least, most};
  }
  return found;
}

std::vector<Passes> weighed_passes(const Evidence& evidence) {
  if (evidence.is_made_for_candidate()) return as_the_reference_weighs(evidence.reference().first().microbatches);
  if (most_unequal({as_recorded(evidence.reference())})) return {};
  return {as_recorded(evidence.candidate())};
}

}  // namespace

// The run adds its passes' gradients up as they are, so one device must give them all the same weight. That is exact,
// and shows wrong weights that move the gradients by less than their rounding.
Answer unequal_shares(const Question& asked) {
  const auto apart = most_unequal(weighed_passes(asked.evidence));
  // A loop may also weigh its ranks' gradients after the backward pass, and then they match.
  if (!apart || asked.evidence.overflowed() || !asked.balance().failing().empty()) return std::nullopt;

  const auto& [least, most] = *apart;
  const double ratio = most.weight / least.weight;
  const bool by_terms = least.terms > 0 && std::abs(most.terms / least.terms / ratio - 1) < margin::kUnequalShares;
  const char* where = least.among_microbatches ? "in some microbatches than in" : "on some ranks than on";
  Finding finding{.cause = Cause::loss_weighting, .tensors = {key_of(Kind::loss)}, .evidence = {{"ratio", ratio}}};
  finding.message = by_terms ? mean_of_means(least.among_microbatches)
                             : fmt::format("the terms of the loss count for more {} others", where);
  finding.notes.push_back(
      fmt::format("a term of {} counts {:.4g} times as much as one of {}; on one device all count the same", least.name,
                  ratio, most.name));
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
  finding.message = mean_of_means(loss.reweighted->microbatches);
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
