// Gradients are as far from their sums as rounding to a narrower type than the declared one leaves them.

#include <algorithm>

#include "harness/diagnose/rules/balance/rules.h"

namespace gradparity::diagnose::rules::balance {
namespace {

// The check's allowance, if the whole sum were made in this type.
double allowed_in(DType type, const SumCheck& check, const Balance& balance) {
  noise::SumObservation seen = check.seen;
  seen.cast = true;
  for (double* roundoff : {&seen.accumulate, &seen.reduce, &seen.gradient})
    *roundoff = std::max(*roundoff, unit_roundoff(type));
  if (type == DType::fp16) seen.grid = std::max(seen.grid, 0x1p-24 * check.terms.all[0].source->entry.scale);
  return std::abs(balance.factor) * NoiseModel::balance(seen, balance.checks.size()).limit;
}

}  // namespace

Answer narrow(const Question& asked) {
  // A sum in a narrower type reaches every replica.
  if (!ranks_off_alone(*asked.unbalanced[0], asked.balance()).empty()) return std::nullopt;
  for (DType type : {DType::fp32, DType::fp16, DType::bf16}) {
    const auto within = [&](const SumCheck* check) {
      return check->distance <= allowed_in(type, *check, asked.balance());
    };
    // Rounding has no direction, and few values may be lucky.
    const auto typical = [&](const SumCheck* check) {
      const double residual = check->copies[check->worst].residual;
      return check->elements() >= margin::kLeastTelling && residual > margin::kExplained * check->distance &&
             residual >= margin::kLeastOfNarrow * allowed_in(type, *check, asked.balance()) *
                             std::min(1.0, check->size / check->seen.partial);
    };
    if (!std::ranges::all_of(asked.unbalanced, within) || !typical(asked.unbalanced[0])) continue;
    Finding finding{.cause = Cause::cast_mismatch};
    for (const SumCheck* check : asked.unbalanced) finding.tensors.push_back(check->key);
    finding.message = fmt::format("{} accumulated or reduced in a narrower type than is intended, such as {}",
                                  with_verb(finding.tensors.size(), "gradient", "was", "were"), name_of(type));
    finding.notes.push_back(
        fmt::format("each is as far from the sum of its contributions as that type's rounding leaves it ({})",
                    describe(*asked.unbalanced[0])));
    return finding;
  }
  return std::nullopt;
}

}  // namespace gradparity::diagnose::rules::balance
