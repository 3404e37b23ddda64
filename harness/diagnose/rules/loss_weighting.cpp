// A mean of means: each rank or microbatch has the same weight, whatever its number of tokens.

#include <algorithm>

#include "harness/diagnose/rules.h"
#include "harness/diagnose/wording.h"

namespace gradparity::diagnose::rules {

Answer loss_weighting(const Evidence& evidence, const Suspects& suspects) {
  const LossEvidence& loss = evidence.loss;
  if (!loss.reweighted) return std::nullopt;
  compare::Moments pooled;
  for (const Comparison& tensor : evidence.gradients) pooled += tensor.direct;
  const double error = pooled.distance() / pooled.baseline(), skew = loss.reweighted->skew;
  // Tokens' gradients are nearly unrelated, so wrong weights give an error of about their skew. A far larger error has
  // another cause. One within the tensors' bounds counts if it is well above the noise and as large as predicted.
  const double noise = compare::dtype_bound(evidence.rounding.compute, evidence.gradients.size()) / 4 + evidence.drift;
  const bool differ = !suspects.empty() || (error > noise && error > skew / 2);
  if (!differ || !(error <= 4 * skew + 4 * noise)) return std::nullopt;

  Finding finding{.cause = "loss_weighting", .tensors = {"loss"}};
  const char* part = loss.reweighted->microbatches ? "microbatch" : "rank";
  finding.message = fmt::format("the loss is a mean of means: every {} counts the same, whatever its tokens", part);
  finding.notes.push_back(
      fmt::format("the loss is {:.7g}; weighted by tokens it is {:.7g}, and the reference's is {:.7g}", *loss.combined,
                  loss.reweighted->loss, *loss.expected));
  finding.notes.push_back(
      fmt::format("the weights are off by {}, and the gradients by {}", scientific(skew), scientific(error)));
  finding.evidence = {{"loss", *loss.combined},
                      {"weighted_loss", loss.reweighted->loss},
                      {"reference_loss", *loss.expected},
                      {"error", error}};
  return finding;
}

}  // namespace gradparity::diagnose::rules
