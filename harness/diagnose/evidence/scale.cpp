#include <numbers>

#include "harness/diagnose/evidence/comparison.h"
#include "harness/noise/model.h"

namespace gradparity::diagnose::evidence {
namespace {

class Fit {
 public:
  void add(const Moments& direct, double expected, bool measured, const Moments& to_truth = {}) {
    if (!(direct.bb > 0)) return;
    pooled_ += direct;
    to_truth_ += to_truth;
    factors_.push_back(direct.fit());
    // A measured error is each run's from the truth, and the two runs' add in quadrature.
    expected_ = std::hypot(expected_, expected * (measured ? std::numbers::sqrt2 : 1));
  }

  // `limit` gives the factor's bound for a relative error of the tensors.
  template <class Limit>
  Scale judge(const NoiseModel& model, std::optional<double> terms, const Limit& limit, bool trust_small_errors) const {
    if (factors_.empty()) return {};
    // Noise in the reference shrinks a plain fit; the ratio of the norms is unbiased where both are equally noisy.
    const double fitted = pooled_.fit(), ratio = std::copysign(pooled_.norm() / pooled_.baseline(), fitted);
    const double factor = (fitted + ratio) / 2, off = std::abs(factor - 1);
    const double residual = std::sqrt(std::max(0.0, pooled_.dd - std::pow(fitted - 1, 2) * pooled_.bb) / pooled_.bb);
    const double expected = expected_ / pooled_.baseline();
    // Runs that share most of their roundings are nearer than expected. That narrows the bound; nothing widens it.
    const double bound = limit(trust_small_errors ? std::min(residual, expected) : expected);
    const bool shared = (noise::median(factors_) - 1) / (factor - 1) > margin::kSharedFactor;
    // A truth may show that rounding puts the reference itself off by a factor, and it can do that to either run.
    const double shown = to_truth_.bb > 0 ? std::numbers::sqrt2 * std::abs(to_truth_.fit() - 1) : 0;
    const double conceivable = std::max({limit(residual), model.conceivable_factor(residual, expected, terms), shown});
    const bool past = off > bound && shared, in_doubt = past && off <= conceivable;
    return {factor, bound, !past || in_doubt, in_doubt};
  }

 private:
  Moments pooled_, to_truth_;
  std::vector<double> factors_;
  double expected_ = 0;
};

}  // namespace

Scales fit_scales(const Comparisons& stage, const NoiseModel& model, std::optional<double> terms, double slack) {
  Fit common;
  std::map<int, Fit> by_rank;
  double leak = 0;
  for (const Comparison& tensor : stage) {
    if (tensor.negligible() || tensor.overridden || !std::isfinite(tensor.direct.dd)) continue;
    const bool measured = tensor.truth.has_value();
    if (tensor.tensor->sketched()) leak = NoiseModel::sketch_leak();
    common.add(tensor.direct, tensor.expected, measured, tensor.to_truth);
    for (const RankPart& part : tensor.parts) by_rank[part.rank].add(part.direct, part.expected, measured);
  }
  Scales scales{common.judge(
      model, terms, [&](double error) { return std::hypot(model.common_factor(error, terms), leak * error) + slack; },
      true)};
  for (const auto& [rank, fit] : by_rank) {
    scales.by_rank[rank] = fit.judge(
        model, terms, [&](double error) { return model.rank_factor(error, terms, by_rank.size()) + slack; }, false);
  }
  return scales;
}

}  // namespace gradparity::diagnose::evidence
