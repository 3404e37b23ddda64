// Whether two commands round alike. Either may have another kernel, which is no fault.

#include <algorithm>

#include "harness/diagnose/evidence/parts.h"

namespace gradparity::diagnose::evidence {
namespace {

// Equal losses show that the rows were shared out alike, which decides how the gradients' sums round.
std::vector<std::vector<double>> losses_by_rank(const Step& step) {
  std::vector<std::vector<double>> losses;
  for (int rank = 0; rank < step.ranks(); ++rank) {
    for (Kind kind : {Kind::loss, Kind::microbatch_loss}) losses.push_back(step.values(key_of(kind), rank));
  }
  return losses;
}

bool has_same_kernels(const Step& reference, const Step& candidate) {
  const capture::Record &theirs = reference.first(), &own = candidate.first();
  return theirs.repeats && theirs.graph == own.graph && losses_by_rank(reference) == losses_by_rank(candidate);
}

// Rounding errors point every way, so another kernel's do not add up to a clean factor.
bool is_off_by_a_factor(const Comparison& tensor, const Evidence& evidence) {
  const double off = std::abs(tensor.direct.fit() - 1), distance = tensor.direct.distance();
  const double left = std::sqrt(std::max(0.0, distance * distance - off * off * tensor.direct.bb));
  return !tensor.negligible() && !tensor.overridden && tensor.observed.elements >= margin::kLeastForCleanFactor &&
         off > margin::kRoundedConstants * evidence.noise.rounding().compute && left <= margin::kExplained * distance;
}

}  // namespace

bool may_round_alike(const Evidence& plain) {
  const noise::Rounding& rounding = plain.noise.rounding();
  if (rounding.same_bits || !rounding.narrow() || !plain.computes_alike() || plain.measured()) return false;
  if (plain.reference().first().graph.empty() || plain.candidate().first().graph.empty()) return false;
  const auto is_same = [](const Comparison& tensor) {
    return tensor.distance <= margin::kSameNumber * tensor.observed.size;
  };
  const Comparisons &outputs = plain.forward.tensors, &gradients = plain.backward.tensors;
  return !outputs.empty() && std::ranges::all_of(outputs, is_same) && !gradients.empty() && is_same(gradients.front());
}

bool do_round_alike(const Evidence& plain, const Evidence& sharp) {
  const auto shows_a_fault = [&](const Comparison& tensor) { return is_off_by_a_factor(tensor, plain); };
  return (failing(sharp.gradients).empty() && failing(sharp.backward.tensors).empty() && sharp.scale.common.ok) ||
         has_same_kernels(plain.reference(), plain.candidate()) ||
         (!plain.noise.has_few_terms(plain.loss.expected_tokens) &&
          std::ranges::any_of(plain.gradients, shows_a_fault));
}

}  // namespace gradparity::diagnose::evidence
