#include "harness/compare/pursuit.h"

#include "harness/compare/kernel.h"

namespace gradparity::compare {
namespace {

// What is left of a feature below this share of its squares is the rounding of sketches.
constexpr double kSpanned = 1e-12;

Moments of(const Vector& a, const Vector& b) { return moments_of(a.data(), b.data(), a.size()); }

// Takes the part along `direction` out of `vector`, and returns how many times `direction` that was.
double deflate(Vector& vector, const Vector& direction) {
  const double along = of(vector, direction).fit();
  for (std::size_t i = 0; i < vector.size(); ++i) vector[i] -= along * direction[i];
  return along;
}

}  // namespace

// Gram-Schmidt: each feature that is used is taken out of the target and of all that are left.
Fitted pursue(Vector target, std::vector<Vector> features, const Pursuit& how) {
  struct Used {
    std::size_t feature;
    double in_target;
    Vector in_features;
  };
  std::vector<Used> used;
  Vector least;
  for (const Vector& feature : features) least.push_back(kSpanned * of(feature, feature).bb);
  const auto use = [&](std::size_t chosen) {
    least[chosen] = HUGE_VAL;
    Used& now = used.emplace_back(Used{chosen, deflate(target, features[chosen]), Vector(features.size())});
    for (std::size_t f = 0; f < features.size(); ++f) {
      if (least[f] < HUGE_VAL) now.in_features[f] = deflate(features[f], features[chosen]);
    }
  };
  for (std::size_t f = 0; f < how.given; ++f) {
    if (of(target, features[f]).bb > least[f]) use(f);
  }

  Fitted fitted{.weights = Vector(features.size()), .residuals = {of(target, target).norm()}};
  while (fitted.picked.size() < how.most && fitted.residuals.back() > how.enough) {
    std::size_t best = 0;
    double most = 0;
    for (std::size_t f = how.given; f < features.size(); ++f) {
      const Moments sums = of(target, features[f]);
      if (sums.bb > least[f] && sums.ab * sums.fit() > most) std::tie(best, most) = std::pair(f, sums.ab * sums.fit());
    }
    if (most == 0) break;
    use(best);
    fitted.picked.push_back(best);
    fitted.residuals.push_back(of(target, target).norm());
  }
  for (std::size_t u = used.size(); u-- > 0;) {
    double weight = used[u].in_target;
    for (std::size_t later = u + 1; later < used.size(); ++later)
      weight -= used[u].in_features[used[later].feature] * fitted.weights[used[later].feature];
    fitted.weights[used[u].feature] = weight;
  }
  return fitted;
}

}  // namespace gradparity::compare
