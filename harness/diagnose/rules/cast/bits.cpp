// Values that should be wide carry only a narrow type's bits.

#include <algorithm>

#include "harness/diagnose/rules/cast/detectors.h"

namespace gradparity::diagnose::rules::cast {
namespace {

// How many of a tensor's sampled values a narrow type holds exactly.
struct Bits {
  const Comparison* tensor;
  Index values = 0, exact = 0, expected_values = 0, expected_exact = 0;
  bool dense = false;

  // A value has no further bits by chance once in 256 times or so.
  bool narrow() const { return values > 0 && exact == values; }
  bool reference_wide() const { return 2 * expected_exact < expected_values; }
};

Bits bits_of(const Evidence& evidence, const Comparison& tensor, DType type) {
  const auto own = compare::sample(tensor.candidate(), true), expected = compare::sample(tensor.reference, true);
  Bits bits{&tensor,
            std::ssize(own.values),
            compare::count_exact(own.values, type),
            std::ssize(expected.values),
            compare::count_exact(expected.values, type),
            static_cast<double>(own.values.size()) >= margin::kDense * static_cast<double>(own.read)};
  // A narrow sum that is then divided by 3 in a wide type gains bits, but only those of the third.
  const int ranks = evidence.candidate().mesh().size(&Axis::splits_tokens);
  if (!bits.narrow() && ranks > 1 && tensor.kind() == Kind::grad && type != DType::fp32) {
    bits.exact =
        std::max(bits.exact, compare::count_exact(own.values, type, ranks, evidence.candidate().dtype(tensor.key)));
  }
  return bits;
}

// Gradients that are computed narrow become wide only where a wide sum has several terms that are not zero.
bool sums_several(const Step& step) {
  const auto tokens = by_rank(step, key_of(Kind::tokens));
  const auto busy = std::ranges::count_if(tokens, [](double count) { return count != 0 && !std::isnan(count); }) /
                    step.mesh().size(Role::tensor);
  return (tokens.empty() ? step.mesh().size(&Axis::splits_tokens) : busy) > 1;
}

// An expert may well have all its tokens on one rank.
bool has_several_terms(const Evidence& evidence, const std::string& key) {
  const Step& step = evidence.candidate();
  if (step.contributions(key).empty())
    return evidence.routing.routers.empty() && std::ranges::none_of(step.mesh().axes, &Axis::experts);
  std::set<int> ranks;
  for (const auto& [rank, source] : step.contributions(key)) {
    if (source->entry.sketch->squares > 0) ranks.insert(rank);
  }
  return ranks.size() > 1;
}

Selection narrow_sums(const Evidence& evidence, const std::vector<Bits>& all, DType type) {
  const Step& step = evidence.candidate();
  const bool accumulates = step.microbatches() > 1, several = sums_several(step);
  Selection pooled, single;
  Index values = 0, exact = 0;
  for (const Bits& bits : all) {
    // A gradient that differs may never have been summed at all.
    if (!bits.tensor->ok || !(several || (accumulates && bits.reference_wide()))) continue;
    pooled.push_back(bits.tensor);
    values += bits.values;
    exact += bits.exact;
    // One tensor alone is exact too if only one rank used it, but then it is the reference's bit for bit.
    const bool rounded_again = bits.tensor->direct.distance() >
                               evidence.noise.rounding().compute * margin::kRoundedAgain * bits.tensor->observed.size;
    if (bits.narrow() && bits.dense && bits.values >= margin::kLeastExactSums && rounded_again &&
        has_several_terms(evidence, bits.tensor->key))
      single.push_back(bits.tensor);
  }
  const bool dense = std::ranges::any_of(all, [](const Bits& bits) { return bits.dense && bits.tensor->ok; });
  // Most sums of two bf16 values fit fp16 anyway, and in one tensor all of them may.
  if (type != evidence.compute && type == DType::fp16) {
    return dense && values >= margin::kLeastExactSumsInFp16 && exact == values &&
                   pooled.size() == evidence.gradients.size()
               ? pooled
               : Selection{};
  }
  if (dense && values >= margin::kLeastExactSums && exact == values && 2 * pooled.size() > all.size()) return pooled;
  // Ranks with their own positions may each have all of a row, as of a position's embedding.
  return step.mesh().size(Role::tensor) * step.mesh().size(Role::context) == 1 && several ? single : Selection{};
}

// A weight that stayed as it was says nothing of the type in which the update was made.
bool never_moved(const Step& step, const Comparison& tensor) {
  if (tensor.kind() != Kind::updated) return false;
  const auto before = whole_values(&step, sibling(Kind::param, tensor.key), tensor.tensor->shape());
  return before && compare::moments(tensor.candidate(), *before).dd == 0;
}

Answer with_bits_of(DType type, const Evidence& evidence, const Selection& stage) {
  const Step& step = evidence.candidate();
  const IntendedDtype intended(evidence);
  const Declared declared(step);
  std::vector<Bits> computed_narrow;
  Selection rounded;
  for (const Comparison* each : stage) {
    const Comparison& tensor = *each;
    if (!step.has(tensor.key) || tensor.overridden || !narrower(type, intended(tensor.key))) continue;
    const auto compute = declared.of(tensor.key).compute;
    const bool gradient = tensor.kind() == Kind::grad;
    if ((gradient || capture::has_rows(capture::kind(tensor.key))) && compute && !narrower(type, *compute)) {
      const bool compressed = type == DType::fp16 && tensor.tensor->starts_exact(tensor.worst, type);
      if (gradient && (type == *compute || compressed)) computed_narrow.push_back(bits_of(evidence, tensor, type));
      continue;
    }
    // A rounding can hide in the bound of an update, and in that of a gradient which is computed in fp16.
    const bool may_hide = tensor.kind() == Kind::updated || (gradient && evidence.noise.rounding().narrow());
    if (tensor.ok && !may_hide) continue;
    if (!gradient && !tensor.tensor->starts_exact(tensor.worst, type)) continue;
    const Bits bits = bits_of(evidence, tensor, type);
    if (!bits.narrow() || bits.values < (tensor.ok ? margin::kLeastExactWithinBound : margin::kLeastExact) ||
        !bits.reference_wide() || never_moved(step, tensor))
      continue;
    // Constants such as ones are exact in any type, so the values must also be the reference's, rounded.
    const Moments apart = compare::moments(tensor.candidate(), tensor.reference);
    if (apart.distance() <= (gradient ? margin::kCastRoundingsOfGradients : margin::kCastRoundings) *
                                unit_roundoff(type) * apart.baseline())
      rounded.push_back(&tensor);
  }
  if (rounded.empty()) rounded = narrow_sums(evidence, computed_narrow, type);
  if (rounded.empty()) return std::nullopt;
  return finding_for(keys_of(rounded),
                     fmt::format("values carry only {}'s bits where {} is intended", name_of(type),
                                 name_of(intended(rounded[0]->key))),
                     fmt::format("every non-zero value sampled from {} is exact in {}",
                                 counted(rounded.size(), "tensor"), name_of(type)));
}

}  // namespace

Answer by_bits(const Question& asked) {
  for (DType type : {DType::bf16, DType::fp16, DType::fp32}) {
    if (Answer finding = with_bits_of(type, asked.evidence, asked.tensors)) return finding;
  }
  return std::nullopt;
}

}  // namespace gradparity::diagnose::rules::cast
