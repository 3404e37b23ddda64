#include "harness/compare/bounds.h"

#include <algorithm>
#include <cmath>

namespace gradparity::compare {
namespace {

constexpr double kBf16 = 0x1p-8, kFp16 = 0x1p-11, kFp32 = 0x1p-24;

// Float8 rounds to 2^-4 at the products' inputs alone, and each product averages over many such errors.
constexpr double kFloat8 = 0x1p-6;

// A sharded run's error stays within this many times the unsharded run's.
constexpr double kMeasuredFactor = 4;

// In a trained model one ill-conditioned token can carry nearly all of the error, which is then a single random number,
// and two such numbers are often far apart. A wide type has bits to spare for that.
constexpr double kMeasuredFactorWide = 16;

DType gradient_dtype(const capture::Step& step) {
  std::optional<DType> narrowest;
  for (const std::string& key : step.keys("grad")) {
    if (!narrowest || narrower(step.dtype(key), *narrowest)) narrowest = step.dtype(key);
  }
  return narrowest.value_or(DType::fp64);
}

double roundoff(std::optional<DType> type) { return type ? unit_roundoff(*type) : 0; }

}  // namespace

DType compute_dtype(const capture::Step& step) { return step.first().precision.compute.value_or(gradient_dtype(step)); }

Rounding rounding_of(const capture::Step& step) {
  const capture::Precision& meant = step.first().precision;
  const DType compute = compute_dtype(step);
  // In fp64 no value is near enough to a float8 tie for two runs to round it differently.
  const bool float8 = meant.float8 && compute != DType::fp64;
  Rounding rounding{
      .compute = std::max({roundoff(compute), roundoff(meant.floor), meant.tf32 ? kFp16 : 0, float8 ? kFloat8 : 0}),
      .flips = float8};
  double sum = std::max({roundoff(meant.reduce), roundoff(meant.accumulate), roundoff(gradient_dtype(step))});
  for (const capture::PrecisionOverride& item : meant.overrides) {
    rounding.compute = std::max(rounding.compute, roundoff(item.compute));
    sum = std::max({sum, roundoff(item.reduce), roundoff(item.master)});
  }
  const auto microbatches = static_cast<double>(std::max<std::size_t>(step.values("microbatch_loss", 0).size(), 1));
  rounding.sum = sum * std::sqrt(step.mesh().size(Role::data) + microbatches);
  return rounding;
}

Rounding coarser(const Rounding& a, const Rounding& b) {
  return {std::max(a.compute, b.compute), std::max(a.sum, b.sum), a.flips || b.flips};
}

double dtype_bound(double roundoff, std::size_t tensors) {
  // 16-bit products are summed in fp32, so only their inputs and outputs round; wide types round at every addition.
  const double roundings = roundoff >= kBf16 ? 32 : roundoff >= kFp16 ? 64 : roundoff >= kFp32 ? 2048 : 32768;
  return roundings * roundoff * std::pow(std::max(1.0, static_cast<double>(tensors) / 64), 0.25);
}

double allowance(const Observation& tensor, const Climate& climate) {
  const Rounding& rounding = climate.rounding;
  const double root = std::sqrt(static_cast<double>(tensor.elements));
  // The norm of a few errors varies more from run to run than that of many.
  const double few = 1 + 2 / root;
  const auto from_sample = [&](double own, double typical) {
    return (rounding.narrow() ? kMeasuredFactor : kMeasuredFactorWide) * few *
           std::max({own, typical * tensor.size, typical * climate.magnitude});
  };
  const double others =
      (rounding.sum + climate.drift) * tensor.size + from_sample(tensor.repeat, climate.typical_repeat);
  const double floor = (rounding.narrow() ? 1 : 32) * rounding.compute * tensor.size;
  const double measured = tensor.noise ? from_sample(*tensor.noise, climate.typical_noise) + floor : 0;
  if (tensor.noise && !rounding.flips) return measured + others;
  // A gradient whose terms cancel keeps their rounding errors, which are as large as in its neighbours.
  const double bound = dtype_bound(rounding.compute, climate.tensors);
  const double residue = (bound + climate.drift) / 32 * climate.magnitude * (root + 4);
  return std::max(measured, bound * few * tensor.size + residue) + others;
}

double scale_bound(const Rounding& rounding, double residual, std::optional<double> terms) {
  if (!rounding.narrow()) return dtype_bound(rounding.compute, 0) + rounding.sum + residual;
  // The loss's weight can round one way in one run and the other way in the other, for every token alike.
  const double common = (rounding.compute == kBf16 ? 1.7 : 4) * rounding.compute;
  // One token's rounding errors reach all gradients, so the fewer the tokens, the more of the error is common to all.
  const double few = terms && *terms > 0 ? 4 / std::sqrt(std::max(*terms, 1.0)) : 0;
  return std::max(common * std::max(1.0, few), std::clamp(few, 0.2, 0.7) * residual);
}

double loss_bound(const Rounding& rounding, std::optional<double> noise) {
  const double floor = (rounding.narrow() ? 4 : 256) * rounding.compute;
  return noise ? kMeasuredFactor * *noise + floor / 2 : floor;
}

double norm_bound(DType type, Index largest) {
  // PyTorch adds the squares one after another on a CPU, and loses more of each as the sum grows.
  const double adding = std::min(unit_roundoff(type), kFp32), n = static_cast<double>(largest);
  return 4 * unit_roundoff(type) + 64 * adding + std::min(0.5, adding * std::max(n / 256, 7.5e-7 * n * std::sqrt(n)));
}

}  // namespace gradparity::compare
