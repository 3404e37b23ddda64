#include "harness/diagnose/decision/power.h"

#include <algorithm>

namespace gradparity::diagnose {

Power weaker(const Power& a, const Power& b) {
  const Power& weakest = b.weakest > a.weakest ? b : a;
  return {std::max(a.overall, b.overall), std::max(a.scale, b.scale),     weakest.weakest,
          weakest.weakest_tensor,         std::max(a.rank, b.rank),       std::max(a.clip_norm, b.clip_norm),
          std::max(a.update, b.update),   std::max(a.balance, b.balance), std::max(a.forward, b.forward)};
}

}  // namespace gradparity::diagnose

namespace gradparity::diagnose::decision {
namespace {

struct Pool {
  double allowed = 0, distance = 0, size = 0;

  // Of a tensor, or of a rank's part.
  void add(const auto& compared, double weight = 1) {
    const double blur = weight * (compared.observed.sketched ? NoiseModel::sketch_blur() : 1);
    allowed = std::hypot(allowed, blur * compared.allowed);
    distance = std::hypot(distance, blur * compared.distance);
    size = std::hypot(size, weight * compared.observed.size);
  }
  double power() const { return size > 0 ? (allowed + distance) / size : 0; }
};

Pool pool_of(const Selection& tensors) {
  Pool pool;
  for (const Comparison* tensor : tensors) pool.add(*tensor, 1 / std::sqrt(tensor->sampled));
  return pool;
}

// A further factor multiplies the one that is there.
double scale_power(const Scale& scale) {
  return (scale.bound + std::abs(scale.factor - 1)) / std::min(1.0, scale.factor);
}

std::optional<double> rank_power(const Selection& gradients) {
  std::map<int, Pool> by_rank;
  for (const Comparison* tensor : gradients) {
    for (const RankPart& part : tensor->parts) by_rank[part.rank].add(part);
  }
  if (by_rank.size() < 2) return std::nullopt;
  double worst = 0;
  for (const auto& [rank, pool] : by_rank) worst = std::max(worst, pool.power());
  return worst;
}

// Nothing for a step that takes no norm.
std::optional<double> clip_power(const ClipEvidence& clipping) {
  const bool unlogged = std::ranges::all_of(clipping.audit.norms, [](const auto& norm) { return norm.logged.empty(); });
  const auto has_threshold = [](const NormAudit& norm) { return std::isfinite(norm.clip.max_norm); };
  if (unlogged && clipping.basis == ClipEvidence::Basis::formula &&
      std::ranges::none_of(clipping.audit.norms, has_threshold))
    return std::nullopt;
  const double applied = unlogged && clipping.basis == ClipEvidence::Basis::reference ? scale_power(clipping.scale) : 0;
  return std::max(applied, power_of(clipping.audit));
}

}  // namespace

double power_of(const ClipAudit& audit) {
  double worst = 0;
  for (const NormAudit& norm : audit.norms)
    worst = std::max(worst, std::max(norm.limits.below, norm.limits.above) + norm.error);
  return worst;
}

std::optional<Power> power_of(const SumChecks& checks) {
  Power power{.scale = HUGE_VAL};
  double missed = 0, size = 0;
  for (const SumCheck* check : checks) {
    // The buckets of a small tensor are its values.
    const double blur = check->elements() > capture::kBuckets ? NoiseModel::sketch_blur() : 1;
    const double own = blur * (check->allowed + check->distance);
    missed = std::hypot(missed, own);
    size = std::hypot(size, check->length);
    if (check->negligible() || !(own >= power.weakest * check->length)) continue;
    power.weakest = own / check->length;
    power.weakest_tensor = check->key;
  }
  if (power.weakest_tensor.empty()) return std::nullopt;
  power.overall = missed / size;
  power.balance = power.weakest;
  return power;
}

OverallPower overall_power_of(const Evidence& evidence, const Coverage& coverage) {
  Selection gradients = coverage.admitted(evidence, Stage::gradients);
  std::erase_if(gradients, [](const Comparison* tensor) { return tensor->overridden; });
  Moments direct;
  for (const Comparison* tensor : gradients) direct += tensor->direct;
  return {pool_of(gradients).power(), direct.bb > 0 ? direct.distance() / direct.baseline() : 0};
}

std::optional<Power> power_of(const Evidence& evidence, const Coverage& coverage) {
  const Selection gradients = coverage.admitted(evidence, Stage::gradients);
  Power power{.overall = pool_of(gradients).power(), .rank = rank_power(gradients)};
  for (const Comparison* tensor : gradients) {
    const double caught = pool_of({tensor}).power();
    if (tensor->negligible() || !(caught >= power.weakest)) continue;
    power.weakest = caught;
    power.weakest_tensor = tensor->key;
  }
  if (power.weakest_tensor.empty()) return std::nullopt;
  const OverallPower overall = overall_power_of(evidence, coverage);
  if (overall.is_too_wide() && std::ranges::none_of(gradients, &Comparison::overridden)) {
    power.overall = OverallPower::kAlwaysCaught + overall.error;
  }
  // Where the user bounds every tensor, no factor was fitted.
  const Scale& scale = evidence.scale.common;
  power.scale = scale.bound > 0 ? std::min(scale_power(scale), power.overall) : power.overall;

  for (const Comparison* output : coverage.admitted(evidence, Stage::forward)) {
    if (!output->negligible()) power.forward = std::max(power.forward.value_or(0), pool_of({output}).power());
  }
  if (!coverage.unchecked.contains(Stage::clipping)) power.clip_norm = clip_power(evidence.clipping);
  // Gradients that were read after a clip have its threshold for their norm, so only the logged norms show a factor.
  if (evidence.clipping.threshold_met && power.clip_norm) power.scale = std::max(power.scale, *power.clip_norm);
  if (!coverage.scale_unchecked.empty()) power.scale = HUGE_VAL;
  Selection moves = evidence.of(Stage::update);
  std::erase_if(moves, [](const Comparison* move) { return move->negligible(); });
  if (!coverage.unchecked.contains(Stage::update)) power.update = pool_of(moves).power();
  return power;
}

}  // namespace gradparity::diagnose::decision
