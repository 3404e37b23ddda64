#include "harness/compare/digest.h"

#include <numeric>

#include "harness/compare/pursuit.h"
#include "harness/noise/margins.h"

namespace gradparity::compare {
namespace {

using capture::kBuckets;
namespace margin = noise::margin;

Moments of(const Buckets& a, const Buckets& b) { return compare::moments_of(a.data(), b.data(), kBuckets); }

Vector as_vector(const Buckets& buckets) { return {buckets.begin(), buckets.end()}; }

// 0 if all the values were finite, and else what they would have made of a sum.
double taint(const capture::Folded& sums) { return sums.nans > 0 ? std::nan("") : sums.infinities > 0 ? HUGE_VAL : 0; }

// An operand as multiples of the parts, and what they leave of it.
struct Shared {
  Vector factors;
  Buckets rest{};
};

// The features are all parts together, and then each of `apart`.
std::vector<Vector> features_of(const std::vector<DigestPart>& parts, const std::vector<std::size_t>& apart) {
  std::vector<Vector> features{Vector(kBuckets)};
  for (const DigestPart& part : parts)
    std::ranges::transform(features[0], part.digest.sums.buckets, features[0].begin(), std::plus{});
  for (std::size_t p : apart) features.push_back(as_vector(parts[p].digest.sums.buckets));
  return features;
}

// The few parts that, with factors of their own, explain nearly all that one factor leaves of the operand.
std::vector<std::size_t> parts_apart(const std::vector<DigestPart>& parts, const Digest& operand, double resolution) {
  std::vector<std::size_t> all(parts.size());
  std::iota(all.begin(), all.end(), 0);
  Fitted fitted = pursue(as_vector(operand.sums.buckets), features_of(parts, all),
                         {1, margin::kMostPicked, resolution * operand.length()});
  const Vector& left = fitted.residuals;
  if (!(left.back() <= margin::kWellExplained * left[0])) return {};
  // The last picks only fit noise.
  while (!fitted.picked.empty() && left[fitted.picked.size() - 1] <= margin::kIdlePick * left.back())
    fitted.picked.pop_back();
  for (std::size_t& feature : fitted.picked) --feature;
  return fitted.picked;
}

Shared share(const Digest& operand, std::size_t parts, const std::vector<std::size_t>& apart,
             const std::vector<Vector>& features) {
  const Vector weights = pursue(as_vector(operand.sums.buckets), features, {.given = features.size()}).weights;
  Shared shared{Vector(parts, weights[0]), operand.sums.buckets};
  for (std::size_t f = 0; f < features.size(); ++f) {
    if (f > 0) shared.factors[apart[f - 1]] += weights[f];
    for (int b = 0; b < kBuckets; ++b) shared.rest[b] -= weights[f] * features[f][b];
  }
  return shared;
}

// Each part's share of what the factors leave. A part with few samples is taken to be much like the others.
Vector shares_of_rest(const std::vector<DigestPart>& parts, const Digest& operand, const Vector& factors) {
  Vector squares;
  for (std::size_t p = 0; p < parts.size(); ++p) {
    double& sum = squares.emplace_back();
    for (std::size_t s = 0; s < parts[p].sampled.size(); ++s)
      sum += std::pow(operand.samples[parts[p].sampled[s]] - factors[p] * parts[p].digest.samples[s], 2);
  }
  const double mean = std::reduce(squares.begin(), squares.end()) / static_cast<double>(operand.samples.size());
  Vector shares;
  for (std::size_t p = 0; p < parts.size(); ++p) {
    const double own =
        (squares[p] + margin::kPriorSamples * mean) / (std::ssize(parts[p].sampled) + margin::kPriorSamples);
    shares.push_back(static_cast<double>(parts[p].elements) * (mean > 0 && std::isfinite(mean) ? own / mean : 1));
  }
  const double total = std::reduce(shares.begin(), shares.end());
  for (double& own : shares) own /= total;
  return shares;
}

}  // namespace

void Digest::add_term(const Digest& other, double factor) {
  exact = other.exact && sums.peak == 0 && exact;
  add(sums, other.sums, factor);
  samples.resize(other.samples.size());
  for (std::size_t s = 0; s < samples.size(); ++s) samples[s] += factor * other.samples[s];
}

double Digest::length() const { return of(sums.buckets, sums.buckets).norm(); }

Moments moments_of(const Digest& a, const Digest& b, double resolution, bool masks) {
  Moments sums = of(a.sums.buckets, b.sums.buckets);
  const Moments sampled = moments_of(a.samples.data(), b.samples.data(), a.samples.size());
  sums.peak_d = sampled.peak_d;
  sums.peak_b = b.exact ? b.sums.peak : std::max(sampled.peak_b, b.sums.peak);
  // A few elements can cancel in the buckets. What the samples and the statistics show is there for certain.
  sums.dd = std::max(sums.dd, sampled.dd);
  if (a.exact && b.exact) {
    sums.dd = std::fmax(sums.dd, std::pow(std::sqrt(a.sums.squares) - std::sqrt(b.sums.squares), 2));
    sums.peak_d = std::max(sums.peak_d, std::abs(a.sums.peak - b.sums.peak));
  }
  if (sums.peak_d == 0 && sums.dd <= resolution * resolution * std::max(sums.aa, sums.bb)) sums.dd = 0;

  if (masks && a.sums.nans + b.sums.nans == 0 && a.sums.infinities == b.sums.infinities) return sums;
  sums.aa += taint(a.sums);
  sums.bb += taint(b.sums);
  sums.ab += taint(a.sums) + taint(b.sums);
  sums.dd += taint(a.sums) + taint(b.sums);
  return sums;
}

std::vector<Part<Slots>> estimate_parts(const std::vector<DigestPart>& parts, const std::vector<Digest>& operands,
                                        const std::vector<Pair>& pairs, double resolution, bool masks) {
  const std::vector<std::size_t> apart = parts_apart(parts, operands.at(1), resolution);
  const std::vector<Vector> features = features_of(parts, apart);
  std::vector<Shared> shared;
  shared.reserve(operands.size());
  for (const Digest& operand : operands) shared.push_back(share(operand, parts.size(), apart, features));
  const Vector shares = shares_of_rest(parts, operands[1], shared[1].factors);

  std::vector<Part<Slots>> measured;
  Vector squares;
  for (const DigestPart& part : parts) {
    measured.push_back({.ranks = part.ranks, .elements = part.elements, .estimated = true});
    squares.push_back(std::pow(part.digest.length(), 2));
  }
  for (const auto& [slot, a, b] : pairs) {
    const Moments whole = moments_of(operands[a], operands[b], resolution, masks);
    const Moments rest = of(shared[a].rest, shared[b].rest);
    const bool finite = std::isfinite(whole.dd), equal = whole.dd == 0;
    for (std::size_t p = 0; p < parts.size(); ++p) {
      const double x = shared[a].factors[p], y = shared[b].factors[p], own = squares[p], share = shares[p];
      Moments& sums = measured[p].sums.moments.at(slot);
      sums = {x * x * own + share * rest.aa, y * y * own + share * rest.bb, x * y * own + share * rest.ab,
              equal ? 0 : (x - y) * (x - y) * own + share * rest.dd};
      if (!finite && taint(parts[p].digest.sums) != 0) sums = whole;
    }
  }
  return measured;
}

}  // namespace gradparity::compare
