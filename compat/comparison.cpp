// comparison.h, wording.h and rows.h

#include <algorithm>

#include "compat/convert.h"
#include "harness/diagnose/wording.h"
#include "harness/noise/quantiles.h"

namespace gradparity::diagnose {

using compare::stored_tensor;
using compat::current;
using compat::released;

bool may_be_masked(const std::string& key) { return capture::may_be_masked(capture::kind(key)); }

double Comparison::relative(double length) const {
  return evidence::Comparison{.observed = {.size = observed.size}, .allowed = allowed, .overridden = overridden}
      .relative(length);
}

void Comparison::measure() {
  evidence::Comparison tensor = current(*this);
  evidence::measure(tensor);
  *this = released(tensor);
}

void Comparison::allow(double length, double between_replicas, const Overrides& overrides) {
  evidence::Comparison tensor = current(*this);
  evidence::allow(tensor, length, between_replicas, overrides);
  std::tie(allowed, allowed_spread, overridden, ok) =
      std::tie(tensor.allowed, tensor.allowed_spread, tensor.overridden, tensor.ok);
}

bool Comparison::explained_by(const Field& hypothesis, double growth) const {
  return current(*this).explained_by(compare::values_of(hypothesis), growth);
}

Suspects failing(const Comparisons& stage) {
  Suspects suspects;
  for (const Comparison& tensor : stage) {
    if (!tensor.ok) suspects.push_back(&tensor);
  }
  return suspects;
}

Strings keys_of(const Suspects& suspects) {
  Strings keys(suspects.size());
  std::ranges::transform(suspects, keys.begin(), &Comparison::key);
  return keys;
}

const Comparison* find(const Comparisons& stage, const std::string& key) {
  const auto found = std::ranges::find(stage, key, &Comparison::key);
  return found == stage.end() ? nullptr : &*found;
}

void measure_all(Comparisons& stage) {
  parallel_for(stage.size(), [&](std::size_t i) { stage[i].measure(); });
}

compare::Climate bound_by_noise(Comparisons& stage, compare::Climate climate, const Overrides& overrides) {
  evidence::Comparisons tensors = current(stage);
  const noise::Typical typical = typical_of(tensors);
  evidence::bound_by_noise(tensors, noise::NoiseModel(current(climate.rounding), climate.drift, typical), overrides);
  for (std::size_t i = 0; i < stage.size(); ++i) stage[i] = released(tensors[i]);
  return {climate.rounding, typical.tensors, typical.magnitude, typical.noise, typical.repeat, climate.drift};
}

double spread_of(const TensorView& view) { return compare::spread(*stored_tensor(view)); }
double spread_along(const TensorView& view, const std::string& axis) { return stored_tensor(view)->spread_along(axis); }

AxisNames disagreeing_axes(const TensorView& view, const Step& step, double allowed) {
  return evidence::disagreeing_axes(*stored_tensor(view), step, allowed);
}

std::vector<double> errors_by_rank(const TensorView& view, const Field& baseline, int ranks) {
  return evidence::errors_by_rank(*stored_tensor(view), compare::values_of(baseline), ranks);
}

std::optional<Field> whole_field(const Step* step, const std::string& key, const Shape& shape) {
  const auto values = evidence::whole_values(step, key, shape);
  return values ? std::optional(compare::field_of(*values, shape)) : std::nullopt;
}

std::optional<Comparison> pair_up(const Step& reference, const Step& candidate, const std::string& key) {
  const auto pair = evidence::pair_up(reference, candidate, key);
  return pair ? std::optional(released(*pair)) : std::nullopt;
}

double median(std::vector<double> values) { return noise::median(std::move(values)); }

std::string against_bound(double error, double bound) { return rules::against_bound(error, bound); }
std::string against_bound(const Comparison& tensor) { return rules::against_bound(current(tensor)); }

const Comparison& worst_of(const Suspects& suspects) {
  evidence::Comparisons tensors;
  for (const Comparison* tensor : suspects) tensors.push_back(current(*tensor));
  return *suspects[&rules::worst_of(all_of(tensors)) - tensors.data()];
}

std::string with_verb(std::size_t count, std::string_view noun, std::string_view one, std::string_view many) {
  return rules::with_verb(count, noun, one, many);
}

std::string name_axes(const AxisNames& axes) { return rules::name_axes(axes); }
std::vector<AxisNames> subsets_of(const AxisNames& axes) { return rules::subsets_of(axes); }

std::vector<KnownFactor> known_factors(const Step& step) {
  std::vector<KnownFactor> factors;
  for (auto& [value, meaning] : rules::mesh_factors(step)) factors.push_back({value, std::move(meaning)});
  return factors;
}

RowMatch match_rows(const Step& reference, const Step& run, const Overrides& overrides) {
  return released(evidence::match_rows(reference, run, overrides));
}

std::optional<TensorView> view_rows(const Step& step, const std::string& key, const RowMatch& match) {
  return evidence::view_rows(step, key, current(match));
}

}  // namespace gradparity::diagnose
