#include "harness/compare/bounds.h"

#include "harness/noise/margins.h"
#include "harness/noise/model.h"

namespace gradparity::compare {
namespace {

using noise::NoiseModel;

static_assert(kPeakFactor == noise::margin::kPeak);

noise::Rounding current(const Rounding& rounding) { return {rounding.compute, rounding.sum, rounding.flips}; }
Rounding released(const noise::Rounding& rounding) { return {rounding.compute, rounding.sum, rounding.flips}; }

}  // namespace

DType compute_dtype(const capture::Step& step) { return noise::compute_dtype(step); }
Rounding rounding_of(const capture::Step& step) { return released(noise::rounding_of(step)); }
Rounding coarser(const Rounding& a, const Rounding& b) { return released(noise::coarser(current(a), current(b))); }
double dtype_bound(double roundoff, std::size_t tensors) { return NoiseModel::assumed(roundoff, tensors).limit; }

double allowance(const Observation& tensor, const Climate& climate) {
  const NoiseModel model(current(climate.rounding), climate.drift,
                         {climate.tensors, climate.magnitude, climate.typical_noise, climate.typical_repeat});
  return model.tensor({tensor.elements, tensor.size, tensor.noise, tensor.repeat}).limit;
}

double scale_bound(const Rounding& rounding, double residual, std::optional<double> terms) {
  return NoiseModel(current(rounding)).common_factor(residual, terms);
}

double loss_bound(const Rounding& rounding, std::optional<double> noise) {
  return NoiseModel(current(rounding)).loss({.elements = 1, .size = 1, .noise = noise}, 0);
}

double norm_bound(DType type, Index largest) {
  const auto elements = static_cast<double>(largest);
  // With no values to simulate the sum on, the shortfall is that of normal ones, measured up to 460 million of them.
  const double shortfall =
      type == DType::fp64 ? 0 : std::min(noise::margin::kMostShortfall, 1.2e-14 * std::pow(elements, 1.5));
  return NoiseModel::norm(type, elements, shortfall).below;
}

}  // namespace gradparity::compare
