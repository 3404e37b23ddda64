#include "harness/diagnose/comparison.h"

#include <algorithm>
#include <limits>

namespace gradparity::diagnose {
namespace {

using compare::Moments;

struct Pass {
  Moments direct, to_truth, noise, repeat;

  Pass& operator+=(const Pass& more) {
    direct += more.direct;
    to_truth += more.to_truth;
    noise += more.noise;
    repeat += more.repeat;
    return *this;
  }
};

double peak_of(const Moments& sums) { return sums.peak_b > 0 ? sums.peak_d / sums.peak_b : 0; }

}  // namespace

bool may_be_masked(const std::string& key) {
  const std::string kind = capture::kind_of(key);
  return kind == "input" || kind == "buffer" || kind == "activation";
}

double Comparison::relative(double length) const {
  const double unit = negligible() ? allowed : observed.size;
  return length == 0 ? 0 : length / unit;
}

void Comparison::measure() {
  const Field first = view.copy(0);
  compare::Fields fields{&first, &reference};
  if (truth) fields.push_back(&*truth);
  if (repeat) fields.push_back(&*repeat);
  const bool masked = may_be_masked(key);
  const auto sums_of = [masked](const compare::Window& window, std::size_t a, std::size_t b) {
    return masked ? compare::moments_in(window, a, b)
                  : compare::moments_of(window.values[a], window.values[b], window.count);
  };
  const auto pass = compare::fold<Pass>(fields, [&](const compare::Window& window, Pass& sums) {
    sums.direct += sums_of(window, 0, 1);
    if (truth) sums.to_truth += sums_of(window, 0, 2);
    if (truth) sums.noise += sums_of(window, 1, 2);
    if (repeat) sums.repeat += sums_of(window, fields.size() - 1, 1);
  });
  if (truth && !std::isfinite(pass.noise.bb)) truth.reset();
  const Moments& against = truth ? pass.to_truth : pass.direct;
  direct = pass.direct;
  observed = {.elements = view.size(), .size = against.baseline()};
  if (truth) observed.noise = pass.noise.distance();
  if (std::isfinite(pass.repeat.dd)) observed.repeat = pass.repeat.distance();
  distance = against.distance();
  peak = peak_of(against);

  for (std::size_t k : view.distinct_copies()) {
    if (k == 0) continue;
    const Field other = view.copy(k);
    const auto sums =
        compare::fold<Pass>({&other, &first, &baseline()}, [&](const compare::Window& window, Pass& total) {
          total.direct += sums_of(window, 0, 1);
          total.to_truth += sums_of(window, 0, 2);
        });
    spread = worse(spread, sums.direct.distance());
    peak = std::max(peak, peak_of(sums.to_truth));
    if (!std::isnan(distance) && !(sums.to_truth.distance() <= distance)) worst = k;
    distance = worse(distance, sums.to_truth.distance());
  }
  // An ill-conditioned element is far off in the reference too.
  peak = std::max(0.0, peak - compare::kPeakFactor * std::max(truth ? peak_of(pass.noise) : 0, peak_of(pass.repeat)));
}

void Comparison::allow(double length, double between_replicas, const Overrides& overrides) {
  const auto chosen = overrides.bound(key);
  overridden = chosen.has_value();
  allowed = chosen ? *chosen * observed.size : length;
  allowed_spread = chosen ? allowed : between_replicas;
  const bool spike = !overridden && !negligible() && peak > compare::kPeakFactor * bound();
  ok = std::isfinite(distance) && distance <= allowed && replicas_agree() && !spike;
}

bool Comparison::explained_by(const Field& hypothesis, double growth) const {
  const double limit = std::min(allowed * growth, distance / 2);
  return std::ranges::all_of(view.distinct_copies(), [&](std::size_t k) {
    return compare::measure(view.copy(k), hypothesis).distance() <= limit;
  });
}

Suspects failing(const Comparisons& stage) {
  Suspects suspects;
  for (const Comparison& tensor : stage) {
    if (!tensor.ok) suspects.push_back(&tensor);
  }
  return suspects;
}

Strings keys_of(const Suspects& suspects) {
  Strings keys;
  for (const Comparison* tensor : suspects) keys.push_back(tensor->key);
  return keys;
}

const Comparison* find(const Comparisons& stage, const std::string& key) {
  const auto found = std::ranges::find(stage, key, &Comparison::key);
  return found == stage.end() ? nullptr : &*found;
}

void measure_all(Comparisons& stage) {
  parallel_for(stage.size(), [&](std::size_t i) { stage[i].measure(); });
}

double median(std::vector<double> values) {
  if (values.empty()) return 0;
  const auto middle = values.begin() + std::ssize(values) / 2;
  std::ranges::nth_element(values, middle);
  return *middle;
}

compare::Climate bound_by_noise(Comparisons& stage, compare::Climate climate, const Overrides& overrides) {
  std::vector<double> magnitudes, noises, repeats;
  for (Comparison& tensor : stage) {
    compare::Observation& seen = tensor.observed;
    if (!(seen.size > 0) || !std::isfinite(seen.size + seen.noise.value_or(0))) continue;
    magnitudes.push_back(seen.size / std::sqrt(static_cast<double>(seen.elements)));
    if (seen.noise) noises.push_back(*seen.noise / seen.size);
    repeats.push_back(seen.repeat / seen.size);
  }
  climate.tensors = stage.size();
  climate.magnitude = median(magnitudes);
  climate.typical_noise = median(noises);
  climate.typical_repeat = median(repeats);
  for (Comparison& tensor : stage) {
    const double length = compare::allowance(tensor.observed, climate);
    // Two replicas that round independently are some 1.4 times the noise apart, and the allowance is 4 times it.
    tensor.allow(length, length / 2, overrides);
  }
  return climate;
}

double spread_of(const TensorView& view) {
  double furthest = 0;
  for (std::size_t k : view.distinct_copies()) {
    if (k > 0) furthest = worse(furthest, compare::measure(view.copy(k), view.copy(0)).distance());
  }
  return furthest;
}

double spread_along(const TensorView& view, const std::string& axis) {
  double furthest = 0;
  for (std::size_t k = 1; k < view.copies(); ++k) {
    furthest = worse(furthest, compare::measure(view.copy(k), view.copy_from_leaders(k, axis)).distance());
  }
  return furthest;
}

AxisNames disagreeing_axes(const TensorView& view, const Step& step, double allowed) {
  std::vector<std::pair<double, std::string>> found;
  for (const std::string& axis : step.axes()) {
    const double spread = spread_along(view, axis);
    if (!(spread <= allowed)) found.emplace_back(std::isnan(spread) ? HUGE_VAL : spread, axis);
  }
  std::ranges::stable_sort(found, std::greater{}, [](const auto& item) { return item.first; });
  AxisNames axes;
  for (auto& [spread, axis] : found) axes.push_back(std::move(axis));
  return axes;
}

std::vector<double> errors_by_rank(const TensorView& view, const Field& baseline, int ranks) {
  std::vector<Moments> sums(ranks);
  std::vector<bool> holds(ranks, false);
  for (std::size_t k = 0; k < view.copies(); ++k) {
    const Field copy = view.copy(k);
    for (const capture::Cell& cell : view.cells()) {
      std::optional<Moments> here;
      for (const auto& replicas : cell.terms) {
        if (k >= replicas.size()) continue;
        if (!here) here = compare::measure(copy.crop(cell.box), baseline.crop(cell.box));
        sums[replicas[k].rank] += *here;
        holds[replicas[k].rank] = true;
      }
    }
  }
  std::vector<double> errors(ranks, std::numeric_limits<double>::quiet_NaN());
  for (int rank = 0; rank < ranks; ++rank) {
    if (!holds[rank]) continue;
    const double error = sums[rank].dd == 0 ? 0 : sums[rank].distance() / sums[rank].baseline();
    errors[rank] = std::isnan(error) ? HUGE_VAL : error;
  }
  return errors;
}

std::optional<Field> whole_field(const Step* step, const std::string& key, const Shape& shape) {
  if (step == nullptr || !step->has(key) || step->shape(key) != shape) return std::nullopt;
  const TensorView view(*step, key);
  if (!view.complete()) return std::nullopt;
  return view.copy(0);
}

std::optional<Comparison> pair_up(const Step& reference, const Step& candidate, const std::string& key) {
  if (!candidate.has(key)) return std::nullopt;
  auto expected = whole_field(&reference, key, candidate.shape(key));
  if (!expected) return std::nullopt;
  return Comparison{.key = key, .view = TensorView(candidate, key), .reference = std::move(*expected)};
}

}  // namespace gradparity::diagnose
