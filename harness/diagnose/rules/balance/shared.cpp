#include <algorithm>

#include "harness/compare/pursuit.h"
#include "harness/diagnose/rules/balance/rules.h"

namespace gradparity::diagnose::rules::balance {

std::string describe(const SumCheck& check) {
  return fmt::format("imbalance {}, bound {}", scientific(check.relative(check.distance)),
                     scientific(check.relative(check.allowed)));
}

Buckets worst_copy(const SumCheck& check) {
  return check.gradient ? check.gradient->sketch(check.copies[check.worst].copy).buckets : Buckets{};
}

std::set<int> holders_of(const SumCheck& check, std::size_t copy) {
  std::set<int> ranks;
  for (const auto& part : check.gradient->sketch_parts(copy)) ranks.insert(part.ranks.begin(), part.ranks.end());
  return ranks;
}

std::optional<std::vector<double>> fit_weights(const Fit& fit, const std::vector<Buckets>& parts) {
  const Index spare = fit.elements / margin::kLeastForFactor - 1;
  if (parts.size() < 2 || spare < 1) return std::nullopt;
  std::vector<compare::Vector> features{{fit.whole.begin(), fit.whole.end()}};
  for (const Buckets& part : parts) features.emplace_back(part.begin(), part.end());
  const std::size_t most = std::min({margin::kMostPicked, parts.size() - 1, static_cast<std::size_t>(spare)});
  const compare::Fitted fitted =
      compare::pursue({fit.target.begin(), fit.target.end()}, std::move(features),
                      {.given = 1, .most = most, .enough = fit.exhaustive ? 0 : fit.allowed});
  const double left = fitted.residuals.back();
  if (!(left <= fit.allowed && left < margin::kWellExplained * fitted.residuals[0])) return std::nullopt;
  std::vector<double> weights(fitted.weights.begin() + 1, fitted.weights.end());
  for (double& weight : weights) weight += fitted.weights[0];
  return weights;
}

void normalise(std::vector<double>& weights, const Balance& balance) {
  const bool anchored = std::ranges::any_of(balance.checks, [](const SumCheck& a) { return a.ok && !a.negligible(); });
  const double right = anchored ? balance.factor : balance.usual;
  double unit = std::ranges::min(weights, {}, [&](double weight) { return std::abs(weight - right); });
  if (std::abs(unit / right - 1) > margin::kKnownFactor) {
    std::vector<double> kept = weights;
    const double largest = std::abs(std::ranges::max(weights, {}, [](double weight) { return std::abs(weight); }));
    std::erase_if(kept, [&](double weight) { return std::abs(weight) <= margin::kLostWeight * largest; });
    std::ranges::sort(kept);
    unit = kept.empty() ? right : kept[(kept.size() - 1) / 2];
  }
  for (double& weight : weights) weight /= unit;
}

std::vector<int> ranks_off_alone(const SumCheck& check, const Balance& balance) {
  std::vector<int> ranks;
  bool is_one_right = false;
  for (const Proportion& copy : check.copies) {
    const bool is_right = check.distance_of(copy, balance.factor) <= check.allowed;
    is_one_right = is_one_right || is_right;
    if (!is_right) std::ranges::copy(holders_of(check, copy.copy), std::back_inserter(ranks));
  }
  std::ranges::sort(ranks);
  return is_one_right ? ranks : std::vector<int>{};
}

Answer unexplained(const Question& asked) {
  const SumCheck& worst =
      *std::ranges::max(asked.unbalanced, {}, [](const SumCheck* a) { return a->distance / a->allowed; });
  Finding finding{
      .cause = Cause::unexplained,
      .message = with_verb(asked.unbalanced.size(), "gradient", "is", "are") + " not the sum of what autograd produced",
      .notes = {fmt::format("furthest off is {} ({})", worst.key, describe(worst))},
      .help =
          "look at what changes these gradients between the backward pass and the optimizer; if that is "
          "intended, leave them out, as `check --ignore` does",
      .evidence = {{"error", worst.relative(worst.distance)}, {"bound", worst.relative(worst.allowed)}}};
  if (const std::vector<int> ranks = ranks_off_alone(worst, asked.balance()); !ranks.empty()) {
    finding.notes.push_back(fmt::format("it is off on {} alone, as where a device has gone bad", list_ranks(ranks)));
    if (ranks.size() == 1) finding.rank = ranks[0];
  } else if (asked.previous() == nullptr && asked.step().number() > 0) {
    finding.notes.emplace_back(
        "gradients that were never cleared look like this; a capture with the step before can tell");
  }
  for (const SumCheck* check : asked.unbalanced) finding.tensors.push_back(check->key);
  return finding;
}

}  // namespace gradparity::diagnose::rules::balance
