#include "harness/diagnose/evidence/comparison.h"

#include <algorithm>
#include <limits>

#include "harness/compare/viewed_tensor.h"

namespace gradparity::diagnose::evidence {
namespace {

using compare::larger;
using compare::Slots;

enum Slot : std::uint8_t { kDirect, kToTruth, kNoise, kRepeat, kToRepeat, kSpread };

double peak_of(const Moments& sums) { return sums.peak_b > 0 ? sums.peak_d / sums.peak_b : 0; }

const Moments& to_baseline(const Comparison& tensor, const Slots& sums) {
  return sums[tensor.truth ? kToTruth : kDirect];
}

noise::Observation observe(const Comparison& tensor, const Slots& sums, Index elements) {
  noise::Observation seen{
      .elements = elements, .size = to_baseline(tensor, sums).baseline(), .sketched = tensor.tensor->sketched()};
  if (tensor.truth) seen.noise = sums[kNoise].distance();
  // A repeat that follows the candidate shows the candidate's error, and no noise.
  if (std::isfinite(sums[kRepeat].dd)) {
    seen.repeat = std::fmin(sums[kRepeat].distance(), margin::kRepeatNearness * sums[kToRepeat].distance());
  }
  return seen;
}

// Ranks compute gradients and activations for themselves. Anything else they copy, or multiply by one number.
bool ranks_compute(const Comparison& tensor) {
  const Kind kind = tensor.kind();
  return (kind == Kind::grad || (capture::has_rows(kind) && kind != Kind::input)) && tensor.tensor->layout().complete;
}

Slots measure_copy(const Comparison& tensor, std::size_t k, std::map<int, compare::Part<Slots>>& by_rank) {
  std::vector<Values> operands{tensor.tensor->copy(k), tensor.reference};
  std::vector<compare::Pair> pairs{{kDirect, 0, 1}};
  const auto add = [&](const Values& values) {
    operands.push_back(values);
    return operands.size() - 1;
  };
  if (tensor.truth) {
    const std::size_t truth = add(*tensor.truth);
    pairs.insert(pairs.end(), {{kToTruth, 0, truth}, {kNoise, 1, truth}});
  }
  if (tensor.repeat) {
    const std::size_t repeat = add(*tensor.repeat);
    pairs.insert(pairs.end(), {{kRepeat, repeat, 1}, {kToRepeat, 0, repeat}});
  }
  if (k > 0) pairs.push_back({kSpread, 0, add(tensor.tensor->copy())});

  const bool masks = capture::may_be_masked(tensor.kind());
  if (!ranks_compute(tensor)) return tensor.tensor->measure(operands, pairs, masks);
  const auto parts = tensor.tensor->measure_parts(k, operands, pairs, masks);
  compare::add_by_rank(parts, by_rank);
  if (tensor.tensor->sketched()) return tensor.tensor->measure(operands, pairs, masks);
  Slots total;
  for (const auto& part : parts) total += part.sums;
  return total;
}

// What sketches cannot tell from no difference. An update is judged on samples, which are exact.
double unresolved(const Comparison& tensor) {
  if (!tensor.observed.sketched) return 0;
  double resolution = tensor.tensor->layout().resolution;
  for (const Values::Term& term : tensor.baseline().terms)
    resolution = std::max(resolution, term.tensor->layout().resolution);
  return resolution * tensor.observed.size;
}

}  // namespace

std::vector<int> Comparison::failing_ranks() const {
  std::vector<int> ranks;
  for (const RankPart& part : parts) {
    if (!part.ok) ranks.push_back(part.rank);
  }
  return ranks;
}

bool Comparison::explained_by(const Values& hypothesis, double growth) const {
  const double limit = std::min(allowed * growth, distance * most_left);
  return std::ranges::all_of(tensor->layout().distinct, [&](std::size_t k) {
    return compare::moments(tensor->copy(k), hypothesis).distance() <= limit;
  });
}

std::optional<Values> whole_values(const Step* step, const std::string& key, const Shape& shape) {
  const TensorPtr tensor = whole_tensor(step, key, shape);
  return tensor ? std::optional(tensor->copy()) : std::nullopt;
}

std::optional<Comparison> pair_up(const Step& reference, const Step& candidate, const std::string& key) {
  if (!candidate.has(key)) return std::nullopt;
  auto expected = whole_values(&reference, key, candidate.shape(key));
  if (!expected) return std::nullopt;
  return Comparison{.key = key, .tensor = compare::tensor_of(candidate, key), .reference = std::move(*expected)};
}

Comparisons pair_up_all(const Step& reference, const Step& candidate, const Strings& keys) {
  std::vector<std::optional<Comparison>> pairs(keys.size());
  parallel_for(keys.size(), [&](std::size_t i) { pairs[i] = pair_up(reference, candidate, keys[i]); });
  Comparisons all;
  for (auto& pair : pairs) {
    if (pair) all.push_back(std::move(*pair));
  }
  return all;
}

double stored_roundoff(const Step& a, const Step& b, const std::string& key) {
  return std::max(unit_roundoff(a.dtype(key)), unit_roundoff(b.dtype(key)));
}

void measure(Comparison& tensor) {
  std::map<int, compare::Part<Slots>> by_rank;
  const Slots first = measure_copy(tensor, 0, by_rank);
  if (tensor.truth && !std::isfinite(first[kNoise].bb)) tensor.truth.reset();
  tensor.direct = first[kDirect];
  tensor.to_truth = tensor.truth ? first[kNoise] : Moments{};
  tensor.observed = observe(tensor, first, tensor.tensor->size());
  tensor.distance = to_baseline(tensor, first).distance();
  tensor.peak = peak_of(to_baseline(tensor, first));
  tensor.spread = 0;
  tensor.worst = 0;

  for (std::size_t k : tensor.tensor->layout().distinct) {
    if (k == 0) continue;
    const Slots sums = measure_copy(tensor, k, by_rank);
    const Moments& against = to_baseline(tensor, sums);
    tensor.spread = larger(tensor.spread, sums[kSpread].distance());
    tensor.peak = std::max(tensor.peak, peak_of(against));
    if (!std::isnan(tensor.distance) && !(against.distance() <= tensor.distance)) tensor.worst = k;
    tensor.distance = larger(tensor.distance, against.distance());
  }
  // An ill-conditioned element is far off in the reference too.
  const double repeated = std::min(peak_of(first[kRepeat]), margin::kRepeatNearness * peak_of(first[kToRepeat]));
  tensor.peak =
      std::max(0.0, tensor.peak - margin::kPeak * std::max(tensor.truth ? peak_of(first[kNoise]) : 0, repeated));

  tensor.parts.clear();
  tensor.parts.reserve(by_rank.size());
  for (const auto& [rank, part] : by_rank) {
    tensor.parts.push_back({.rank = rank,
                            .direct = part.sums[kDirect],
                            .observed = observe(tensor, part.sums, part.elements),
                            .distance = to_baseline(tensor, part.sums).distance(),
                            .estimated = part.estimated});
  }
}

void measure_all(Comparisons& stage) {
  parallel_for(stage.size(), [&](std::size_t i) { measure(stage[i]); });
}

void allow(Comparison& tensor, double length, double between_replicas, const Overrides& overrides) {
  const auto chosen = overrides.bound(tensor.key);
  tensor.overridden = chosen.has_value();
  tensor.allowed = (chosen ? *chosen * tensor.observed.size : length) + unresolved(tensor);
  tensor.allowed_spread = chosen ? tensor.allowed : between_replicas + unresolved(tensor);
  const bool spike = !tensor.overridden && !tensor.negligible() && tensor.peak > margin::kPeak * tensor.bound();
  tensor.ok = std::isfinite(tensor.distance) && tensor.distance <= tensor.allowed && tensor.replicas_agree() && !spike;
}

void allow_part(Comparison& tensor, RankPart& part, double length) {
  const bool as_whole = tensor.overridden || tensor.negligible() || part.estimated;
  part.allowed = as_whole ? tensor.allowed : std::min(length + unresolved(tensor), tensor.allowed);
  part.ok = part.distance <= part.allowed || (part.estimated && tensor.ok);
  tensor.ok = tensor.ok && part.ok;
}

noise::Typical typical_of(const Comparisons& stage) {
  std::vector<noise::Observation> seen;
  seen.reserve(stage.size());
  for (const Comparison& tensor : stage) seen.push_back(tensor.observed);
  return noise::typical_of(seen);
}

void bound_by_noise(Comparisons& stage, const NoiseModel& model, const Overrides& overrides) {
  std::size_t parts = 0;
  for (const Comparison& tensor : stage) parts += tensor.parts.size();
  for (Comparison& tensor : stage) {
    const noise::Estimate whole = model.tensor(tensor.observed);
    tensor.expected = whole.expected;
    allow(tensor, whole.limit, margin::kReplicaShare * whole.limit, overrides);
    for (RankPart& part : tensor.parts) {
      const noise::Estimate own = model.part(part.observed, tensor.observed, parts);
      part.expected = own.expected;
      allow_part(tensor, part, own.limit);
    }
  }
}

Selection all_of(const Comparisons& stage) {
  Selection all;
  all.reserve(stage.size());
  for (const Comparison& tensor : stage) all.push_back(&tensor);
  return all;
}

Selection failing(const Selection& stage) {
  Selection suspects = stage;
  std::erase_if(suspects, [](const Comparison* tensor) { return tensor->ok; });
  return suspects;
}

Strings keys_of(const Selection& tensors) {
  Strings keys;
  for (const Comparison* tensor : tensors) keys.push_back(tensor->key);
  return keys;
}

AxisNames disagreeing_axes(const Tensor& tensor, const Step& step, double allowed) {
  std::vector<std::pair<double, std::string>> found;
  for (const std::string& axis : step.axes()) {
    const double spread = tensor.spread_along(axis);
    if (!(spread <= allowed)) found.emplace_back(std::isnan(spread) ? HUGE_VAL : spread, axis);
  }
  std::ranges::stable_sort(found, std::greater{}, [](const auto& item) { return item.first; });
  AxisNames axes;
  for (auto& [spread, axis] : found) axes.push_back(std::move(axis));
  return axes;
}

std::vector<double> errors_by_rank(const Tensor& tensor, const Values& baseline, int ranks) {
  std::vector<double> errors(ranks, std::numeric_limits<double>::quiet_NaN());
  for (const auto& [rank, sums] : compare::moments_by_rank(tensor, baseline)) {
    const double error = sums.dd == 0 ? 0 : sums.distance() / sums.baseline();
    errors[rank] = std::isnan(error) ? HUGE_VAL : error;
  }
  return errors;
}

}  // namespace gradparity::diagnose::evidence
