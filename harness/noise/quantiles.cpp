#include <algorithm>
#include <cmath>
#include <numbers>

#include "harness/noise/model.h"

namespace gradparity::noise {

// Newton's method on the logarithm of the tail, which is nearly a parabola.
double normal_quantile(double tail) {
  double z = std::sqrt(-2 * std::log(tail));
  for (int round = 0; round < 4; ++round) {
    const double beyond = std::erfc(z / std::numbers::sqrt2) / 2;
    const double density = std::exp(-z * z / 2) * std::numbers::inv_sqrtpi / std::numbers::sqrt2;
    z += std::log(beyond / tail) * beyond / density;
  }
  return z;
}

// The cube root of a mean of squares is nearly normal (Wilson and Hilferty).
double root_mean_square_quantile(double count, double z) {
  const double variance = 2 / (9 * count);
  return std::pow(1 - variance + z * std::sqrt(variance), 1.5);
}

double median(std::vector<double> values) {
  if (values.empty()) return 0;
  const auto middle = values.begin() + std::ssize(values) / 2;
  std::ranges::nth_element(values, middle);
  return *middle;
}

}  // namespace gradparity::noise
