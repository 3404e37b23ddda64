// Least squares over a few of many features, which are picked one by one.
#pragma once

#include <cstddef>
#include <vector>

namespace gradparity::compare {

using Vector = std::vector<double>;

struct Pursuit {
  std::size_t given = 0;  // the first features, which are always used
  std::size_t most = 0;   // further ones that may be picked
  double enough = 0;      // a residual at which picking stops
};

struct Fitted {
  Vector weights;                   // by feature; 0 for those that were not used
  std::vector<std::size_t> picked;  // beside the given ones, in turn
  Vector residuals;                 // with the given features alone, and after each pick
};

// All vectors have one length. A feature that the ones before it span is left out.
Fitted pursue(Vector target, std::vector<Vector> features, const Pursuit& how);

}  // namespace gradparity::compare
