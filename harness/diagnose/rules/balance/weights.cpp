// The gradient is a sum of the contributions, but some microbatches or ranks have another weight in it, or none.

#include <algorithm>

#include "harness/core/text.h"
#include "harness/diagnose/rules/balance/rules.h"

namespace gradparity::diagnose::rules::balance {
namespace {

constexpr int kAll = -1;
using Label = std::pair<int, int>;  // a rank and a microbatch, either of which may be kAll
using Weights = std::map<Label, double>;

auto weigh_each(const Question& asked, bool ranks, bool microbatches) {
  const auto label = [=](const Term& term) {
    return Label(ranks ? term.rank : kAll, microbatches ? term.microbatch() : kAll);
  };
  return explain_each(asked.unbalanced, [&](const SumCheck& check) -> std::optional<Weights> {
    Weights weights;
    std::vector<Buckets> parts;
    for (const auto& [own, sum] : sums_by(check.terms, label)) {
      if (moments_of(sum, sum).aa == 0) continue;
      weights[own] = 1;
      parts.push_back(sum);
    }
    const Buckets gradient = worst_copy(check);
    const double allowed =
        check.limit * std::max(std::abs(asked.balance().factor), moments_of(gradient, gradient).norm() / check.size);
    auto fitted = fit_weights({gradient, check.sum, check.elements(), allowed, !ranks}, parts);
    if (!fitted) return std::nullopt;
    normalise(*fitted, asked.balance());
    auto next = fitted->begin();
    for (auto& [own, weight] : weights) weight = *next++;
    return weights;
  });
}

bool is_lost(double weight) { return std::abs(weight) < margin::kLostWeight; }

// The weights that stand out from the rest.
Weights odd_among(Weights weights) {
  double furthest = 0;
  for (const auto& [label, weight] : weights) furthest = std::max(furthest, std::abs(weight - 1));
  std::erase_if(weights, [&](const auto& item) {
    return std::abs(item.second - 1) < margin::kLostWeight * std::min(1.0, furthest);
  });
  return weights;
}

bool all_lost(const Weights& odd) {
  return std::ranges::all_of(odd, [](const auto& item) { return is_lost(item.second); });
}

// The ratio of each weight to the next, if there is one for all.
std::optional<double> common_ratio(const std::vector<double>& weights) {
  if (weights.size() < 3) return std::nullopt;
  const double ratio = weights[weights.size() - 2] / weights.back();
  for (std::size_t i = 0; i + 1 < weights.size(); ++i) {
    if (!(std::abs(weights[i] - ratio * weights[i + 1]) <=
          margin::kLostWeight * std::abs(1 - ratio) * std::abs(weights.back())))
      return std::nullopt;
  }
  return is_lost(ratio) ? std::nullopt : std::optional(ratio);
}

// How many microbatches share each weight, if they come in rounds of one length.
std::size_t round_length(const std::vector<double>& weights) {
  const auto alike = [&](std::size_t i, std::size_t length) {
    return std::abs(weights[i] - weights[i - i % length]) <= margin::kLostWeight * std::abs(weights[i]);
  };
  for (std::size_t length = weights.size() / 3; length > 1; --length) {
    bool fits = weights.size() % length == 0;
    for (std::size_t i = 0; i < weights.size(); ++i) fits = fits && alike(i, length);
    if (fits) return length;
  }
  return 1;
}

Answer wrong_accumulation(const Question& asked, bool by_ranks) {
  const auto explained = weigh_each(asked, by_ranks, true);
  if (explained.empty()) return std::nullopt;
  const auto& [example, weights] = explained[0];
  const Weights odd = odd_among(weights);
  std::set<int> ranks, microbatches;
  for (const auto& [label, weight] : odd) {
    if (by_ranks) ranks.insert(label.first);
    microbatches.insert(label.second);
  }
  Strings numbers, shown;
  for (int microbatch : microbatches) numbers.push_back(std::to_string(microbatch));
  std::vector<double> series;
  for (const auto& [label, weight] : weights) {
    if (label.first == odd.begin()->first.first) series.push_back(weight);
  }
  for (double weight : series) shown.push_back(fmt::format("{:.4g}", all_lost(odd) && is_lost(weight) ? 0 : weight));

  Finding finding{.cause = Cause::wrong_accumulation, .tensors = keys_of(explained)};
  const std::string where = place_on(ranks, asked.step(), finding), gradients = counted(explained.size(), "gradient");
  const std::size_t length = round_length(series);
  std::vector<double> rounds;
  for (std::size_t i = 0; i < series.size(); i += length) rounds.push_back(series[i]);
  const auto ratio = common_ratio(rounds);
  if (ratio) {
    finding.factor = ratio;
    finding.message =
        fmt::format("what had accumulated in {} was multiplied by {:.4g} {}{}", gradients, *ratio,
                    length == 1 ? "at each microbatch" : fmt::format("after every {} microbatches", length), where);
  } else if (all_lost(odd)) {
    finding.message = fmt::format("microbatch{} {}{} never reached {}", numbers.size() == 1 ? "" : "es",
                                  in_words(numbers), where, gradients);
  } else {
    finding.message = fmt::format("the microbatches{} have unequal weights in {}", where, gradients);
  }
  finding.notes.push_back(fmt::format("in {} they have the weights {} ({})", example->key,
                                      in_words(shown, "and", shown.size()), describe(*example)));
  return finding;
}

}  // namespace

Answer by_microbatch(const Question& asked) { return wrong_accumulation(asked, false); }
Answer by_rank_and_microbatch(const Question& asked) { return wrong_accumulation(asked, true); }

Answer by_rank(const Question& asked) {
  const auto explained = weigh_each(asked, true, false);
  if (explained.empty()) return std::nullopt;
  const auto& [example, weights] = explained[0];
  const Weights odd = odd_among(weights);
  const std::map<int, double> held = example->gradient->stored_norms(2);
  std::set<int> ranks;
  for (const auto& [label, weight] : odd) ranks.insert(label.first);
  const auto holds_zeros = [&](int rank) { return held.contains(rank) && held.at(rank) == 0; };
  if (all_lost(odd) && std::ranges::all_of(ranks, holds_zeros)) return std::nullopt;

  const Step& step = asked.step();
  Finding finding = all_lost(odd) ? Finding{.cause = Cause::missing_sync}
                                  : scale_finding(step, odd.begin()->second, example->relative(example->allowed));
  finding.tensors = keys_of(explained);
  const std::string where = place_on(ranks, step, finding), gradients = counted(explained.size(), "gradient");
  finding.message =
      all_lost(odd) ? fmt::format("the contributions{} never reached {}", where, gradients)
                    : fmt::format("the contributions{} count {:.6g} times in {}", where, *finding.factor, gradients);
  finding.notes.push_back(fmt::format("with that, {} is the sum of its contributions; without, it has an {}",
                                      example->key, describe(*example)));
  if (!all_lost(odd)) return finding;
  for (const std::string& axis : step.axes()) {
    const auto peer_counts = [&](const auto& item) {
      return !ranks.contains(item.first.first) &&
             step.leader(item.first.first, {axis}) == step.leader(*ranks.begin(), {axis});
    };
    if (!finding.axis && std::ranges::any_of(weights, peer_counts)) finding.axis = axis;
  }
  return finding;
}

}  // namespace gradparity::diagnose::rules::balance
