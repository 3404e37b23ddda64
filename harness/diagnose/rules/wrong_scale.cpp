// The gradient is a multiple of the reference's, in all tensors or some, on all ranks or some.

#include <algorithm>
#include <set>

#include "harness/diagnose/rules.h"
#include "harness/diagnose/wording.h"

namespace gradparity::diagnose::rules {
namespace {

// Any two numbers are in proportion, so a factor is read only from tensors with at least this many.
constexpr Index kLeastElements = 4;

Suspects scaled_by(const Suspects& suspects, double factor) {
  Suspects explained;
  for (const Comparison* tensor : suspects) {
    if (tensor->explained_by(tensor->baseline() * factor, std::abs(factor))) explained.push_back(tensor);
  }
  return explained;
}

// The factor that a tensor is off by, if any. One that is too small to show a proportion can still show a size of the
// mesh, where rounding leaves no room for chance.
std::optional<double> factor_of(const Evidence& evidence, const Comparison& tensor) {
  const double factor = tensor.direct.fit();
  if (tensor.negligible() || !tensor.explained_by(tensor.baseline() * factor, std::abs(factor))) return std::nullopt;
  const auto fits = [&](const KnownFactor& known) {
    return std::abs(factor / known.value - 1) <= std::min(tensor.bound(), 0.02);
  };
  const bool telling =
      tensor.view.size() >= kLeastElements || std::ranges::any_of(known_factors(evidence.candidate()), fits);
  return telling ? std::optional(factor) : std::nullopt;
}

// The fit, or the factor of the mesh that it cannot be told from.
Finding describe_factor(const Evidence& evidence, double fitted, double doubt) {
  Finding finding{.cause = "wrong_scale", .factor = fitted, .evidence = {{"fitted_factor", fitted}}};
  Strings meanings;
  for (const KnownFactor& known : known_factors(evidence.candidate())) {
    if (std::abs(fitted / known.value - 1) > doubt || (!meanings.empty() && known.value != finding.factor)) continue;
    finding.factor = known.value;
    meanings.push_back(known.meaning);
  }
  finding.notes.push_back(meanings.empty() ? "the factor is no size of the mesh, and not the number of microbatches"
                                           : fmt::format("the factor is {}", fmt::join(meanings, ", and ")));
  if (*finding.factor > 1 && !meanings.empty() && !evidence.candidate().first().collectives) {
    finding.notes.emplace_back("without a ledger, a second all-reduce of replicas looks the same");
  }
  return finding;
}

Finding describe(const Evidence& evidence, const Suspects& scaled) {
  compare::Moments pooled;
  for (const Comparison* tensor : scaled) pooled += tensor->direct;
  const double fitted = pooled.fit();
  const double residual = std::sqrt(std::max(0.0, 1 - fitted * pooled.ab / pooled.aa));
  Finding finding = describe_factor(evidence, fitted, std::min(0.05, residual + evidence.scale.bound));
  finding.tensors = keys_of(scaled);
  const bool all = std::ranges::all_of(evidence.gradients, [&](const Comparison& tensor) {
    return tensor.negligible() || std::ranges::count(scaled, &tensor) > 0;
  });
  finding.message =
      fmt::format("{} {:.4g} times the reference's",
                  all ? "the gradients are" : with_verb(scaled.size(), "gradient", "is", "are"), *finding.factor);
  const LossEvidence& loss = evidence.loss;
  if (loss.differs() && std::abs(*loss.combined / *finding.factor - *loss.expected) <=
                            loss.loss->allowed + std::abs(*loss.expected) * evidence.scale.bound) {
    finding.tensors.emplace_back("loss");
    finding.notes.emplace_back("the loss is off by the same factor");
  }
  return finding;
}

// Some ranks' parts are scaled, and the others' are right.
Answer on_some_ranks(const Evidence& evidence, const Suspects& suspects) {
  std::optional<double> factor;
  std::set<int> ranks;
  Strings keys;
  for (const Comparison* tensor : suspects) {
    if (tensor->view.cells().empty() || tensor->view.cells()[0].terms.size() > 1) continue;
    std::map<int, compare::Moments> by_rank;
    for (const capture::Block& block : tensor->view.blocks()) {
      by_rank[block.rank] +=
          compare::measure(Field(tensor->view.shape(), {block}).crop(block.box), tensor->baseline().crop(block.box));
    }
    const auto& furthest =
        std::ranges::max_element(by_rank, {}, [](const auto& item) { return item.second.dd; })->second;
    const double f = factor.value_or(furthest.fit());
    std::set<int> here;
    double left = 0;  // the worst rank's squared error once the factor is taken out
    for (const auto& [rank, sums] : by_rank) {
      const double scaled = std::max(0.0, sums.aa - 2 * f * sums.ab + f * f * sums.bb) / (f * f);
      if (scaled < sums.dd / 4) here.insert(rank);
      left = worse(left, std::min(scaled, sums.dd));
    }
    // The sums cancel, so they resolve an error of 1e-7 at best.
    const bool fits =
        std::sqrt(left) <= std::min(tensor->allowed + 1e-7 * tensor->observed.size, furthest.distance() / 4);
    if (!fits || here.empty() || here.size() == by_rank.size() ||
        (!factor && tensor->view.size() * tensor->view.copies() < 16 * by_rank.size()))
      continue;
    factor = f;
    ranks.merge(here);
    keys.push_back(tensor->key);
  }
  if (!factor) return std::nullopt;
  Finding finding = describe_factor(evidence, *factor, evidence.scale.bound);
  finding.tensors = keys;
  if (ranks.size() == 1) finding.rank = *ranks.begin();
  finding.message = fmt::format("on {}, {} {:.4g} times the reference's", list_ranks({ranks.begin(), ranks.end()}),
                                with_verb(keys.size(), "gradient", "is", "are"), *finding.factor);
  return finding;
}

}  // namespace

Answer wrong_scale(const Evidence& evidence, const Suspects& suspects) {
  if (!evidence.scale.ok) {
    // A factor near 1 is small beside each tensor's noise, so a tensor only has to be consistent with it.
    const double factor = evidence.scale.factor;
    Suspects all;
    const auto consistent = [&](const Comparison& tensor) {
      if (!tensor.negligible() && !tensor.overridden) all.push_back(&tensor);
      const double distance = compare::measure(tensor.candidate(), tensor.baseline() * factor).distance();
      return tensor.overridden || (tensor.replicas_agree() && distance <= tensor.allowed * std::abs(factor));
    };
    if (std::ranges::all_of(evidence.gradients, consistent) && !all.empty()) return describe(evidence, all);
    // The fit has its own noise, which can exceed the bounds of a wide type.
    if (suspects.empty() && !all.empty()) return describe(evidence, all);
  }
  Suspects best;
  std::vector<double> tried;
  for (const Comparison* tensor : suspects) {
    const auto alike = [&](double other) { return std::abs(tensor->direct.fit() / other - 1) <= tensor->bound() / 4; };
    const auto factor = std::ranges::any_of(tried, alike) ? std::nullopt : factor_of(evidence, *tensor);
    if (!factor) continue;
    tried.push_back(*factor);
    if (Suspects group = scaled_by(suspects, *factor); group.size() > best.size()) best = std::move(group);
    if (2 * best.size() > suspects.size() || tried.size() == 8) break;
  }
  if (Answer some = best.size() < suspects.size() ? on_some_ranks(evidence, suspects) : std::nullopt;
      some && some->tensors.size() > best.size())
    return some;
  return best.empty() ? Answer() : describe(evidence, best);
}

}  // namespace gradparity::diagnose::rules
