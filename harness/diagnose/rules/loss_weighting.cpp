// A mean of means: each rank or microbatch has the same weight, whatever its number of tokens.

#include <fmt/ranges.h>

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

using capture::Microbatch;
using Microbatches = std::vector<Microbatch>;

// Two backward passes that one device would give different weights.
struct Unequal {
  Microbatch least, most;
  std::string least_name, most_name;
  bool among_microbatches = false;  // and not only among ranks

  double ratio() const { return most.weight / least.weight; }
};

// The two whose weights are furthest apart, if any are apart. They have no names yet.
std::optional<Unequal> most_unequal(const Microbatches& passes) {
  if (passes.empty()) return std::nullopt;
  const auto [least, most] = std::ranges::minmax(passes, {}, &Microbatch::weight);
  const Unequal found{least, most};
  return found.ratio() > 1 + margin::kUnequalShares ? std::optional(found) : std::nullopt;
}

// `rank` is the word for one, or empty where all ranks have the same tokens.
void name_passes(Unequal& found, bool with_microbatch, std::string_view rank) {
  const auto name = [&](const Microbatch& pass) {
    Strings parts;
    if (with_microbatch) parts.push_back(fmt::format("microbatch {}", pass.microbatch));
    if (!rank.empty()) parts.push_back(fmt::format("{} {}", rank, pass.data_rank));
    return fmt::format("{}", fmt::join(parts, " of "));
  };
  found.least_name = name(found.least);
  found.most_name = name(found.most);
}

// A reference that was made for the run has weighed its passes. Its own loop weighs its microbatches as the run's does,
// so only the ranks of one microbatch are held against each other.
std::optional<Unequal> as_the_reference_weighs(const Microbatches& all) {
  std::map<int, Microbatches> by_number;
  for (const Microbatch& each : all) by_number[each.microbatch].push_back(each);
  std::optional<Unequal> widest;
  for (const auto& [number, ranks] : by_number) {
    const auto found = most_unequal(ranks);
    if (found && (!widest || found->ratio() > widest->ratio())) widest = found;
  }
  if (widest) name_passes(*widest, by_number.size() > 1 || !by_number.contains(0), "data rank");
  return widest;
}

// A run may have recorded the factor on the terms of each of its passes. Here each rank stands for a data rank.
std::optional<Unequal> as_recorded(const Step& step) {
  Microbatches passes;
  for (const capture::Record& record : step.records()) {
    const std::vector<double>& weights = record.term_weights;
    if (weights.empty()) continue;
    const std::vector<double> terms = step.values(key_of(Kind::microbatch_tokens), record.rank);
    for (int i = 0; i < std::ssize(terms) && terms.size() == weights.size(); ++i) {
      if (terms[i] > 0 && weights[i] > 0) passes.push_back({record.rank, i, 1 / weights[i], terms[i]});
    }
  }
  auto found = most_unequal(passes);
  if (!found) return std::nullopt;
  found->among_microbatches = step.records()[found->least.data_rank].term_weights.size() > 1;
  const bool same_tokens = found->among_microbatches && step.mesh().size(&Axis::splits_tokens) == 1;
  name_passes(*found, found->among_microbatches, same_tokens ? "" : "rank");
  return found;
}

std::optional<Unequal> unequal_passes(const Evidence& evidence) {
  if (evidence.is_made_for_candidate()) return as_the_reference_weighs(evidence.reference().first().microbatches);
  return as_recorded(evidence.reference()) ? std::nullopt : as_recorded(evidence.candidate());
}

}  // namespace

// The run adds its passes' gradients up as they are, so one device must give them all the same weight. That is exact,
// and shows wrong weights that move the gradients by less than their rounding.
Answer unequal_shares(const Question& asked) {
  const auto apart = unequal_passes(asked.evidence);
  // A loop may also weigh its ranks' gradients after the backward pass, and then they match.
  if (!apart || asked.evidence.overflowed() || !asked.balance().failing().empty()) return std::nullopt;

  const Microbatch &least = apart->least, &most = apart->most;
  const double ratio = apart->ratio();
  const bool by_terms = least.terms > 0 && std::abs(most.terms / least.terms / ratio - 1) < margin::kUnequalShares;
  const char* where = apart->among_microbatches ? "in some microbatches than in" : "on some ranks than on";
  Finding finding{.cause = Cause::loss_weighting, .tensors = {key_of(Kind::loss)}, .evidence = {{"ratio", ratio}}};
  finding.message = by_terms ? mean_of_means(apart->among_microbatches)
                             : fmt::format("the terms of the loss count for more {} others", where);
  finding.notes.push_back(
      fmt::format("a term of {} counts {:.4g} times as much as one of {}; on one device all count the same",
                  apart->least_name, ratio, apart->most_name));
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
