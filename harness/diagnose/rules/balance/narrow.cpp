// Gradients are as far from their sums as rounding to a narrower type than the declared one leaves them.

#include <algorithm>

#include "harness/diagnose/rules/balance/rules.h"

namespace gradparity::diagnose::rules::balance {
namespace {

// The account's allowance, if the whole sum were made in this type.
double allowed_in(DType type, const Account& account, const Balance& balance) {
  noise::SumObservation seen = account.seen;
  seen.cast = true;
  for (double* roundoff : {&seen.accumulate, &seen.reduce, &seen.gradient})
    *roundoff = std::max(*roundoff, unit_roundoff(type));
  if (type == DType::fp16) seen.grid = std::max(seen.grid, 0x1p-24 * account.terms.all[0].source->entry.scale);
  return std::abs(balance.factor) * NoiseModel::balance(seen, balance.accounts.size()).limit;
}

}  // namespace

Answer narrow(const Question& asked) {
  for (DType type : {DType::fp32, DType::fp16, DType::bf16}) {
    const auto within = [&](const Account* account) {
      return account->distance <= allowed_in(type, *account, asked.balance());
    };
    // Rounding has no direction, and few values may be lucky.
    const auto typical = [&](const Account* account) {
      const double residual = account->copies[account->worst].residual;
      return account->elements() >= margin::kLeastForSecondCause && residual > margin::kExplained * account->distance &&
             residual >= margin::kLeastOfNarrow * allowed_in(type, *account, asked.balance()) *
                             std::min(1.0, account->size / account->seen.partial);
    };
    if (!std::ranges::all_of(asked.unbalanced, within) || !typical(asked.unbalanced[0])) continue;
    Finding finding{.cause = Cause::cast_mismatch};
    for (const Account* account : asked.unbalanced) finding.tensors.push_back(account->key);
    finding.message = fmt::format("{} accumulated or reduced in a narrower type than is meant, such as {}",
                                  with_verb(finding.tensors.size(), "gradient", "was", "were"), name_of(type));
    finding.notes.push_back(
        fmt::format("each is as far from the sum of its contributions as that type's rounding leaves it ({})",
                    describe(*asked.unbalanced[0])));
    return finding;
  }
  return std::nullopt;
}

}  // namespace gradparity::diagnose::rules::balance
