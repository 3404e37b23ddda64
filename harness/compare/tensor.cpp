#include "harness/compare/tensor.h"

namespace gradparity::compare {

Values Values::operator*(double factor) const {
  Values scaled = *this;
  for (Term& term : scaled.terms) term.factor *= factor;
  return scaled;
}

Values Values::operator+(const Values& other) const {
  Values sum = *this;
  sum.terms.insert(sum.terms.end(), other.terms.begin(), other.terms.end());
  return sum;
}

Slots& Slots::operator+=(const Slots& more) {
  for (std::size_t i = 0; i < moments.size(); ++i) moments[i] += more.moments[i];
  return *this;
}

Tally& Tally::operator+=(const Tally& more) {
  for (std::size_t i = 0; i < sums.size(); ++i) sums[i] += more.sums[i];
  for (std::size_t i = 0; i < peaks.size(); ++i) peaks[i] = larger(peaks[i], more.peaks[i]);
  return *this;
}

bool comparable(const Tensor& a, const Tensor& b) {
  return a.shape() == b.shape() && a.sketched() == b.sketched() && a.layout().row_dim == b.layout().row_dim;
}

capture::Folded Tensor::sketch(std::size_t copy) const {
  capture::Folded whole;
  for (const auto& part : sketch_parts(copy)) add(whole, part.sums);
  return whole;
}

Moments moments(const Values& a, const Values& b) {
  return a.terms.at(0).tensor->measure({a, b}, {{0, 0, 1}}, true)[0];
}

Sample sample(const Values& values, bool as_stored) { return values.terms.at(0).tensor->sample(values, as_stored); }

double spread(const Tensor& tensor) {
  double furthest = 0;
  for (std::size_t k : tensor.layout().distinct) {
    if (k > 0) furthest = larger(furthest, moments(tensor.copy(k), tensor.copy()).distance());
  }
  return furthest;
}

std::map<int, Moments> moments_by_rank(const Tensor& tensor, const Values& b, const Values* a) {
  std::map<int, Part<Slots>> parts;
  for (std::size_t k : tensor.layout().distinct) {
    add_by_rank(tensor.measure_parts(k, {a != nullptr ? *a : tensor.copy(k), b}, {{0, 0, 1}}, true), parts);
  }
  std::map<int, Moments> by_rank;
  for (const auto& [rank, part] : parts) by_rank[rank] = part.sums[0];
  return by_rank;
}

}  // namespace gradparity::compare
