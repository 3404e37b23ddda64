// The gradient is a multiple of the reference's, in all tensors or some, on all ranks or some.

#include <algorithm>
#include <set>

#include "harness/core/parallel.h"
#include "harness/diagnose/rules/rule.h"
#include "harness/noise/model.h"

namespace gradparity::diagnose::rules {
namespace {

// Factors that are tried, before the suspects are taken to have none in common.
constexpr std::size_t kMostTries = 8;

Selection scaled_by(const Selection& suspects, double factor) {
  Selection explained;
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
  const auto fits = [&](const MeshFactor& known) {
    return std::abs(factor / known.value - 1) <= std::min(tensor.bound(), margin::kKnownFactorAlone);
  };
  const bool telling =
      tensor.tensor->size() >= margin::kLeastForFactor || std::ranges::any_of(mesh_factors(evidence.candidate()), fits);
  return telling ? std::optional(factor) : std::nullopt;
}

Finding describe(const Evidence& evidence, const Selection& scaled) {
  Moments pooled;
  for (const Comparison* tensor : scaled) pooled += tensor->direct;
  const double fitted = pooled.fit();
  const double residual = std::sqrt(std::max(0.0, 1 - fitted * pooled.ab / pooled.aa));
  Finding finding = scale_finding(evidence.candidate(), fitted,
                                  std::min(margin::kKnownFactor, residual + evidence.scale.common.bound));
  finding.tensors = keys_of(scaled);
  const std::set<const Comparison*> named(scaled.begin(), scaled.end());
  const bool all = std::ranges::all_of(
      evidence.gradients, [&](const Comparison& tensor) { return tensor.negligible() || named.contains(&tensor); });
  finding.message =
      fmt::format("{} {:.4g} times the reference's",
                  all ? "the gradients are" : with_verb(scaled.size(), "gradient", "is", "are"), *finding.factor);
  const std::vector<NormAudit>& norms = evidence.clipping.audit.norms;
  const auto at_threshold = [](const NormAudit& norm) { return norm.sits_at(norm.clip.max_norm); };
  if (all && evidence.candidate().first().clips.empty() && std::ranges::any_of(norms, at_threshold)) {
    finding.notes.emplace_back("their norm is the reference's clip threshold, as if they were read after a clip");
    finding.help = "record the gradients before the clip, with before_clipping(), and compare again";
  }
  const LossEvidence& loss = evidence.loss;
  if (loss.differs() && std::abs(*loss.combined / *finding.factor - *loss.expected) <=
                            loss.loss->allowed + std::abs(*loss.expected) * evidence.scale.common.bound) {
    finding.tensors.push_back(loss.loss->key);
    // A loss that was found is taken at the gradients' own scale, so it says nothing more.
    if (!evidence.candidate().first().found_loss) finding.notes.emplace_back("the loss is off by the same factor");
  }
  return finding;
}

// The ranks whose part of the tensor is `factor` times the baseline's, if the others' parts are right.
std::set<int> ranks_scaled_by(double factor, const Comparison& tensor, const std::map<int, Moments>& by_rank,
                              int furthest) {
  const std::vector<int> past_bound = tensor.failing_ranks();
  std::set<int> ranks;
  std::size_t fitting = 0;
  double left = 0;  // the worst rank's squared error once the factor is taken out
  for (const auto& [rank, sums] : by_rank) {
    const double scaled = std::max(0.0, sums.aa - 2 * factor * sums.ab + factor * factor * sums.bb) / (factor * factor);
    left = compare::larger(left, std::min(scaled, sums.dd));
    if (!(scaled < std::pow(margin::kExplained, 2) * sums.dd)) continue;
    ++fitting;
    // A few small values can fit any factor by chance, so only a part that is past its own bound is blamed.
    if (rank == furthest || std::ranges::binary_search(past_bound, rank)) ranks.insert(rank);
  }
  const double limit = std::min(tensor.allowed + margin::kResolution * tensor.observed.size,
                                margin::kWellExplained * by_rank.at(furthest).distance());
  return std::sqrt(left) <= limit && fitting < by_rank.size() ? ranks : std::set<int>{};
}

// Some ranks' parts are scaled, and the others' are right.
Answer on_some_ranks(const Evidence& evidence, const Selection& suspects) {
  std::optional<double> factor;
  std::set<int> ranks;
  Strings keys;
  std::vector<std::map<int, Moments>> measured(suspects.size());
  parallel_for(suspects.size(), [&](std::size_t i) {
    const Comparison& tensor = *suspects[i];
    if (!tensor.tensor->layout().pending && !tensor.parts.empty())
      measured[i] = compare::moments_by_rank(*tensor.tensor, tensor.baseline());
  });
  for (std::size_t i = 0; i < suspects.size(); ++i) {
    const Comparison* tensor = suspects[i];
    const Tensor::Layout& layout = tensor->tensor->layout();
    const std::map<int, Moments>& by_rank = measured[i];
    if (by_rank.empty()) continue;
    const auto& [furthest, sums] =
        *std::ranges::max_element(by_rank, {}, [](const auto& item) { return item.second.dd; });
    if (!factor && tensor->tensor->size() * layout.copies < margin::kLeastTelling * by_rank.size()) continue;
    std::set<int> here = ranks_scaled_by(factor.value_or(sums.fit()), *tensor, by_rank, furthest);
    if (here.empty()) continue;
    factor = factor.value_or(sums.fit());
    ranks.merge(here);
    keys.push_back(tensor->key);
  }
  if (!factor) return std::nullopt;
  return scale_finding(evidence.candidate(), *factor, evidence.scale.common.bound, keys, {ranks.begin(), ranks.end()});
}

}  // namespace

Answer wrong_scale(const Question& asked) {
  const Evidence& evidence = asked.evidence;
  Selection suspects = asked.suspects;
  std::erase_if(suspects, [](const Comparison* tensor) { return tensor->rounds_to_factor; });
  if (asked.tensors.empty()) return std::nullopt;
  if (!evidence.scale.common.ok) {
    // A factor near 1 is small beside each tensor's noise, so a tensor only has to be consistent with it.
    const double factor = evidence.scale.common.factor;
    Selection all;
    const auto consistent = [&](const Comparison& tensor) {
      if (!tensor.negligible() && !tensor.overridden) all.push_back(&tensor);
      const double distance = compare::moments(tensor.candidate(), tensor.baseline() * factor).distance();
      return tensor.overridden || (tensor.replicas_agree() && distance <= tensor.allowed * std::abs(factor));
    };
    if (std::ranges::all_of(evidence.gradients, consistent) && !all.empty()) return describe(evidence, all);
    // The fit has its own noise, which can exceed the bounds of a wide type.
    if (suspects.empty() && !all.empty()) return describe(evidence, all);
  }
  Selection best;
  std::vector<double> tried;
  for (const Comparison* tensor : suspects) {
    const auto alike = [&](double other) {
      return std::abs(tensor->direct.fit() / other - 1) <= margin::kNoticeable * tensor->bound();
    };
    const auto factor = std::ranges::any_of(tried, alike) ? std::nullopt : factor_of(evidence, *tensor);
    if (!factor) continue;
    tried.push_back(*factor);
    if (Selection group = scaled_by(suspects, *factor); group.size() > best.size()) best = std::move(group);
    if (2 * best.size() > suspects.size() || tried.size() == kMostTries) break;
  }
  if (Answer some = best.size() < suspects.size() ? on_some_ranks(evidence, suspects) : std::nullopt;
      some && some->tensors.size() > best.size())
    return some;
  return best.empty() ? Answer() : describe(evidence, best);
}

// All that some ranks hold is off by a factor which is too near 1 to show in any one tensor.
Answer rank_scale(const Question& asked) {
  const Scales& scale = asked.evidence.scale;
  if (!asked.suspects.empty() || asked.tensors.empty()) return std::nullopt;
  std::vector<int> ranks;
  std::vector<double> guilty, others;
  for (const auto& [rank, own] : scale.by_rank) {
    (own.ok ? others : guilty).push_back(own.factor);
    if (!own.ok) ranks.push_back(rank);
  }
  // A factor common to all ranks passes the bounds of some before those of others.
  if (ranks.empty() ||
      (!scale.common.ok && (others.empty() || std::abs(noise::median(others) - 1) > scale.common.bound)))
    return std::nullopt;
  Selection scaled = asked.tensors;
  std::erase_if(scaled, [](const Comparison* tensor) { return tensor->negligible() || tensor->overridden; });
  return scale_finding(asked.evidence.candidate(), noise::median(guilty), scale.common.bound, keys_of(scaled), ranks);
}

}  // namespace gradparity::diagnose::rules
