#include "harness/diagnose/evidence/excused_balance.h"

#include <algorithm>

namespace gradparity::diagnose::evidence {
namespace {

// The imbalance of the worst copy, relatively: along the sum, and across it.
std::pair<double, double> shape_of(const Account& account, double factor) {
  if (account.copies.empty()) return {-1, 0};
  const Proportion& copy = account.copies[account.worst];
  return {account.relative((copy.factor / factor - 1) * account.length), account.relative(copy.residual)};
}

}  // namespace

Balance balance_beside_reference(const Evidence& so_far) {
  Balance balance = so_far.balances.candidate;
  if (balance.failing().empty()) return balance;
  const Balance& theirs = so_far.balances.reference;
  std::map<std::string, const Account*> expected;
  for (const Account& account : theirs.accounts) expected[account.key] = &account;
  std::map<std::string, const Comparison*> compared;
  for (const Comparison& gradient : so_far.gradients) compared[gradient.key] = &gradient;

  const auto is_shared = [&](const Account& own) {
    if (!expected.contains(own.key)) {
      if (!own.gradient) return !so_far.reference().has(own.key);
      return compared.contains(own.key) && compared[own.key]->ok &&
             compared[own.key]->direct.distance() + compared[own.key]->spread <= margin::kWellExplained * own.distance;
    }
    const Account& other = *expected[own.key];
    const auto [along, across] = shape_of(own, balance.factor);
    const auto [other_along, other_across] = shape_of(other, theirs.factor);
    // What is added to a gradient on purpose, such as noise, is only of the same size in both runs.
    const double allowed =
        own.relative(own.allowed) + other.relative(other.allowed) + margin::kWellExplained * other_across;
    return !other.ok && std::hypot(along - other_along, across - other_across) <= allowed;
  };
  std::erase_if(balance.accounts, [&](const Account& account) {
    if (account.ok || !is_shared(account)) return false;
    balance.left_out["both runs change it alike after the backward pass"].push_back(account.key);
    return true;
  });
  if (balance.accounts.empty()) balance.unchecked = "both runs change their gradients alike after the backward pass";
  return balance;
}

// That optimizer may be meant to get the earlier step's gradients too, which no capture holds.
Balance balance_alone(const Step& step, const Step* previous, const Overrides& overrides) {
  Balance balance = balance_of(step, overrides);
  std::erase_if(balance.accounts, [&](const Account& account) {
    if (account.ok || previous == nullptr || !previous->was_not_stepped(capture::name_in(account.key))) return false;
    balance.left_out["it may include the gradients of a step that its optimizer did not take"].push_back(account.key);
    return true;
  });
  return balance;
}

}  // namespace gradparity::diagnose::evidence
