#include "harness/diagnose/decision/imbalance.h"

#include <algorithm>

#include "harness/diagnose/decision/root_cause.h"
#include "harness/diagnose/rules/balance/detectors.h"

namespace gradparity::diagnose::decision {
namespace {

namespace detect = rules::balance;

// The simplest explanations first. Each is asked about what the earlier ones leave.
constexpr std::array kDetectors{detect::absent,  detect::copied_shards, detect::unsynced,
                                detect::stale,   detect::scaled,        detect::by_microbatch,
                                detect::by_rank, detect::zero_shards,   detect::by_rank_and_microbatch,
                                detect::narrow};

Finding in_balance(Finding finding, const Step& step) {
  std::set<std::string> left(finding.tensors.begin(), finding.tensors.end());
  finding.tensors.clear();
  for (const Strings* keys : {&step.keys(Kind::grad), &step.contributed()})
    std::ranges::copy_if(*keys, std::back_inserter(finding.tensors),
                         [&](const std::string& key) { return left.erase(key) > 0; });
  finding = complete(std::move(finding), step, Stage::gradients);
  finding.stage = kBalance;
  return finding;
}

// The imbalance of the worst copy, relatively: along the sum, and across it.
std::pair<double, double> shape_of(const Account& account, double factor) {
  if (account.copies.empty()) return {-1, 0};
  const Proportion& copy = account.copies[account.worst];
  return {account.relative((copy.factor / factor - 1) * account.length), account.relative(copy.residual)};
}

}  // namespace

std::optional<Finding> second_reduction(const Step& step, const Balance& balance) {
  const auto found = detect::summed_again({step, nullptr, balance, {}});
  return found ? std::optional(in_balance(*found, step)) : std::nullopt;
}

std::optional<Finding> loss_scale_left(const Step& step, const Balance& balance) {
  const auto found = detect::still_scaled({step, nullptr, balance, {}});
  return found ? std::optional(in_balance(*found, step)) : std::nullopt;
}

std::vector<Finding> find_imbalance(const Step& step, const Step* previous, const Balance& balance) {
  Accounts suspects = balance.failing();
  std::ranges::stable_sort(suspects, std::greater{}, [](const Account* account) {
    return std::min<Index>(account->elements(), capture::kBuckets);
  });
  const std::size_t all = suspects.size();
  std::vector<std::pair<Index, Finding>> found;  // with the size of its largest gradient
  for (const auto detector : kDetectors) {
    const auto finding = suspects.empty() ? std::nullopt : detector({step, previous, balance, suspects});
    if (!finding) continue;
    const std::set<std::string> named(finding->tensors.begin(), finding->tensors.end());
    const auto is_named = [&](const Account* account) { return named.contains(account->key); };
    found.emplace_back((*std::ranges::find_if(suspects, is_named))->elements(), in_balance(*finding, step));
    std::erase_if(suspects, is_named);
  }
  // Gradients too small to fit a hypothesis follow from the cause that the others show.
  const auto telling = [](const Account* account) { return account->elements() >= margin::kLeastForSecondCause; };
  const auto left = static_cast<std::size_t>(std::ranges::count_if(suspects, telling));
  if (!suspects.empty() && (found.empty() || 2 * left > all))
    found.emplace_back(suspects[0]->elements(),
                       in_balance(detect::unexplained({step, previous, balance, suspects}).value_or(Finding{}), step));
  std::ranges::stable_sort(found, std::greater{}, [](const auto& item) {
    return std::pair(item.first >= margin::kLeastForSecondCause, item.second.tensors.size());
  });
  std::vector<Finding> findings;
  for (auto& [elements, finding] : found) {
    if (findings.empty() || elements >= margin::kLeastForSecondCause) findings.push_back(std::move(finding));
  }
  return findings;
}

Balance balance_beside_reference(const Evidence& evidence) {
  Balance balance = evidence.balances.candidate;
  if (balance.failing().empty()) return balance;
  const Balance& theirs = evidence.balances.reference;
  std::map<std::string, const Account*> expected;
  for (const Account& account : theirs.accounts) expected[account.key] = &account;
  std::map<std::string, const Comparison*> compared;
  for (const Comparison& gradient : evidence.gradients) compared[gradient.key] = &gradient;

  const auto is_shared = [&](const Account& own) {
    if (!expected.contains(own.key)) {
      if (!own.gradient) return !evidence.reference().has(own.key);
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
    balance.left_out["it is not the sum of its contributions, but as the reference has it"].push_back(account.key);
    return true;
  });
  if (balance.accounts.empty()) balance.unchecked = "both runs change their gradients alike after the backward pass";
  return balance;
}

std::vector<Finding> with_imbalance(std::vector<Finding> compared, const Evidence& evidence, const Balance& balance) {
  const auto stage = compared.empty() ? kStages.end() : std::ranges::find(kStages, compared[0].stage);
  const auto gradients = kStages.begin() + static_cast<int>(Stage::gradients);
  // A module's gradient that merely differs says less than microbatches with the wrong weights.
  if (stage < gradients && compared[0].cause != "backward_divergence") return compared;
  std::vector<Finding> found = find_imbalance(evidence.candidate(), evidence.history.previous.get(), balance);
  if (found.empty()) return compared;
  const bool says_more = stage > gradients || found[0].cause == "wrong_accumulation" ||
                         (compared[0].cause == "unexplained" && found[0].cause != "unexplained");
  return says_more ? found : compared;
}

}  // namespace gradparity::diagnose::decision
