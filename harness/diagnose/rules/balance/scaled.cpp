// Some gradients, or some ranks' replicas or shards of them, have a factor that the others lack.

#include <algorithm>

#include "harness/diagnose/rules/balance/rules.h"

namespace gradparity::diagnose::rules::balance {
namespace {

struct Scaling {
  double factor = 1, doubt = 0;
  std::set<int> ranks;
};

// The sum is made of the gradient's shards, each divided by its factor.
bool add_shards(const SumCheck& check, std::size_t copy, const Balance& balance, Scaling& scaling) {
  auto parts = check.gradient->sketch_parts(copy);
  std::erase_if(parts, [](const auto& part) { return part.sums.peak == 0; });
  std::vector<Buckets> shards;
  for (const auto& part : parts) shards.push_back(part.sums.buckets);
  auto factors = fit_weights({check.sum, check.gradient->sketch(copy).buckets, check.elements(), check.limit}, shards);
  if (!factors) return false;
  for (double& factor : *factors) factor = 1 / factor;
  normalise(*factors, balance);
  for (std::size_t p = 0; p < parts.size(); ++p) {
    const double factor = (*factors)[p], share = std::sqrt(parts[p].sums.squares) / std::abs(factor) / check.length;
    if (!(std::abs(factor - 1) * share > margin::kNoticeable * check.limit / check.size)) continue;
    if (scaling.ranks.empty()) scaling.factor = factor;
    scaling.ranks.insert(parts[p].ranks.begin(), parts[p].ranks.end());
  }
  return true;
}

std::optional<Scaling> find_scaling(const SumCheck& check, const Balance& balance) {
  Scaling scaling{.doubt = std::min(margin::kKnownFactor, check.relative(check.allowed))};
  for (const Proportion& copy : check.copies) {
    const double distance = check.distance_of(copy, balance.factor);
    if (distance <= check.allowed) continue;
    if (check.is_proportional(copy) && copy.residual <= margin::kExplained * distance) {
      scaling.factor = copy.factor / balance.factor;
      scaling.ranks.merge(holders_of(check, copy.copy));
    } else if (!add_shards(check, copy.copy, balance, scaling)) {
      return std::nullopt;
    }
  }
  return scaling.ranks.empty() || !std::isfinite(scaling.factor) ? std::nullopt : std::optional(scaling);
}

}  // namespace

Answer still_scaled(const Question& asked) {
  const Balance& balance = asked.balance();
  const auto summed =
      std::ranges::find_if(balance.checks, [](const SumCheck& check) { return !check.terms.all.empty(); });
  if (!balance.unchecked.empty() || summed == balance.checks.end()) return std::nullopt;
  const double scale = 1 / summed->terms.all[0].source->entry.scale;
  // A small scale may as well be a size of the mesh, or the number of microbatches.
  const bool telling = scale > asked.step().ranks() * static_cast<double>(std::max<std::size_t>(
                                                          asked.step().microbatches(), margin::kLeastLossScale));
  if (!telling || std::abs(balance.factor / balance.usual / scale - 1) > margin::kKnownFactor) return std::nullopt;
  Finding finding{.cause = Cause::wrong_scale,
                  .factor = scale,
                  .help = "step the optimizer through its loss scaler, or unscale the gradients first"};
  for (const SumCheck& check : balance.checks) finding.tensors.push_back(check.key);
  finding.message = fmt::format("{} the loss scale of {:g}",
                                with_verb(finding.tensors.size(), "gradient", "still has", "still have"), scale);
  return finding;
}

Answer scaled(const Question& asked) {
  const auto explained =
      explain_each(asked.unbalanced, [&](const SumCheck& check) { return find_scaling(check, asked.balance()); });
  if (explained.empty()) return std::nullopt;
  const auto& [example, first] = explained[0];
  std::set<int> ranks;
  double least = first.factor, most = first.factor;
  for (const auto& [check, scaling] : explained) {
    ranks.insert(scaling.ranks.begin(), scaling.ranks.end());
    std::tie(least, most) = std::pair(std::min(least, scaling.factor), std::max(most, scaling.factor));
  }
  Finding finding = scale_finding(asked.step(), first.factor, first.doubt);
  finding.tensors = keys_of(explained);
  finding.message =
      fmt::format("{} {:.6g} times the sum of {} contributions{}", with_verb(explained.size(), "gradient", "is", "are"),
                  *finding.factor, explained.size() == 1 ? "its" : "their", place_on(ranks, asked.step(), finding));
  finding.notes.push_back(fmt::format("this factor comes on top of the one that all gradients share; {} has an {}",
                                      example->key, describe(*example)));
  if (most - least > margin::kKnownFactor * std::abs(first.factor)) {
    finding.notes.push_back(fmt::format(
        "the factors range from {:.4g} to {:.4g}, as when each gradient is clipped by itself", least, most));
  }
  return finding;
}

}  // namespace gradparity::diagnose::rules::balance
