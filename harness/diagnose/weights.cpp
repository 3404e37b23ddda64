#include "harness/diagnose/weights.h"

#include <algorithm>

namespace gradparity::diagnose {
namespace {

// Rounding the weights to bf16 moves gradients by 5 to 15 times as much, and so does any other small change to them.
constexpr double kSensitivity = 16;

// Values that were stored, not computed, are the same up to the coarser dtype's rounding.
double storage_error(const Evidence& evidence, const std::string& key) {
  const double a = unit_roundoff(evidence.reference().dtype(key)), b = unit_roundoff(evidence.candidate().dtype(key));
  return (a == b ? 0 : std::max(a, b)) + 2 * std::min(std::max(a, b), unit_roundoff(DType::fp32));
}

// How far the reference's weight moves in this step or, where that is not recorded, a generous guess.
double move_of(const Evidence& evidence, const Comparison& weight) {
  const auto after = whole_field(&evidence.reference(), "updated/" + capture::name_in(weight.key), weight.view.shape());
  return after ? compare::measure(*after, weight.reference).distance() : 0.05 * weight.observed.size;
}

// How far apart correct runs may be after steps that nobody saw. Adam turns a gradient error e into a wrong sign in
// about e of the elements, which is 2 sqrt(e) of its move. Single tensors vary too much, so all are taken together.
bool within_unseen_drift(const Evidence& evidence, Index steps) {
  double apart = 0, moved = 0;
  for (const Comparison& weight : evidence.state) {
    if (!weight.key.starts_with("param/")) continue;
    apart =
        std::hypot(apart, std::max(0.0, weight.distance - storage_error(evidence, weight.key) * weight.observed.size));
    moved = std::hypot(moved, move_of(evidence, weight));
  }
  const double share = std::min(1.0, 4 * std::sqrt(compare::dtype_bound(evidence.rounding.compute, 0)));
  return apart <= static_cast<double>(steps) * moved * share;
}

void bound_later_weight(const Evidence& evidence, Comparison& weight, const std::function<bool()>& unseen_drift_fits) {
  const double stored = storage_error(evidence, weight.key) * weight.observed.size;
  const auto before = evidence.history.weight_distance.find(capture::name_in(weight.key));
  double length = stored;
  if (before != evidence.history.weight_distance.end()) {
    length += 2 * before->second;
  } else if (weight.distance > stored && weight.view.complete() && unseen_drift_fits()) {
    length += weight.distance;
  }
  // Replicas drift apart only if they compute their gradients independently, and then no further than other runs.
  const bool independent = evidence.history.steps > 0 && before != evidence.history.weight_distance.end();
  const double small = std::sqrt(evidence.rounding.compute) * weight.observed.size;
  weight.peak = 0;  // a flipped sign is a large error in one element
  weight.allow(length, independent ? 2 * length : std::min(2 * length, stored + small), evidence.overrides);
}

struct Drift {
  double apart = 0, size = 0, furthest = 0;

  void add(double distance, double length, bool is_matrix) {
    apart = std::hypot(apart, distance);
    size = std::hypot(size, length);
    // A matrix that starts at zero, as LoRA's does, hands its own relative error to the gradients behind it.
    if (is_matrix && length > 0) furthest = std::max(furthest, distance / length);
  }
  double effect() const { return size > 0 ? kSensitivity * apart / size + 2 * furthest : 0; }
};

double drift_of(const Evidence& evidence) {
  Drift own, measured;
  for (const Comparison& weight : evidence.state) {
    if (!weight.key.starts_with("param/") || evidence.history.idle.contains(capture::name_in(weight.key))) continue;
    const bool is_matrix = weight.view.shape().size() > 1;
    own.add(weight.distance, weight.observed.size, is_matrix);
    const auto truth =
        evidence.measured ? whole_field(evidence.sides.truth.get(), weight.key, weight.view.shape()) : std::nullopt;
    if (truth && weight.distance > 0) {
      measured.add(compare::measure(weight.reference, *truth).distance(), weight.observed.size, is_matrix);
    }
  }
  // Where the reference drifted from the truth too, its measured noise already holds that much.
  if (own.size > 0) return std::max(0.0, own.effect() - 2 * measured.effect());
  // Without weights, assume Adam at a learning rate of 2% of the weights.
  const double assumed = 0.02 * 2 * std::sqrt(evidence.rounding.compute * static_cast<double>(evidence.step()));
  return (evidence.measured && evidence.rounding.narrow() ? 0 : kSensitivity) * assumed;
}

}  // namespace

void compare_state(Evidence& evidence) {
  const bool first = evidence.history.steps == 0, late = first && evidence.step() > 0;
  for (const std::string& key : evidence.reference().keys()) {
    const bool wanted = key.starts_with("param/") || key.starts_with("buffer/") || (first && key.starts_with("state/"));
    if (!wanted || evidence.overrides.ignores(key)) continue;
    auto pair = pair_up(evidence.reference(), evidence.candidate(), key);
    if (pair && pair->view.complete()) evidence.state.push_back(std::move(*pair));
  }
  measure_all(evidence.state);

  std::optional<bool> fits;
  const auto unseen_drift_fits = [&] {
    if (!fits) fits = within_unseen_drift(evidence, evidence.step());
    return *fits;
  };
  for (Comparison& tensor : evidence.state) {
    if (evidence.step() == 0) {
      const double length = storage_error(evidence, tensor.key) * tensor.observed.size;
      tensor.allow(length, length, evidence.overrides);
    } else if (tensor.key.starts_with("param/")) {
      bound_later_weight(evidence, tensor, unseen_drift_fits);
    }
  }
  if (evidence.step() == 0) return;
  if (!evidence.history.failed && failing(evidence.state).empty()) evidence.drift = drift_of(evidence);

  // Running statistics and moments are computed as gradients are; second moments have twice their error.
  double magnitude = 0;
  for (const Comparison& tensor : evidence.state) {
    if (tensor.key.starts_with("state/") && tensor.view.size() > 1) {
      magnitude = std::max(magnitude, tensor.observed.size / std::sqrt(tensor.view.size()));
    }
  }
  const double computed = 2 * (compare::dtype_bound(evidence.rounding.compute, evidence.state.size()) + evidence.drift);
  for (Comparison& tensor : evidence.state) {
    if (tensor.key.starts_with("param/")) continue;
    // PyTorch keeps an optimizer's step count as a float.
    const double size = tensor.observed.size;
    const bool counts_steps =
        tensor.key.starts_with("state/") && tensor.view.size() == 1 && size == static_cast<double>(evidence.step());
    const bool counter = counts_steps || !is_float(evidence.reference().dtype(tensor.key));
    // The moments of a gradient that cancels to zero are rounding residue themselves.
    const double residue = late && tensor.key.starts_with("state/")
                               ? evidence.rounding.compute * magnitude * std::sqrt(tensor.view.size())
                               : 0;
    const double length =
        counter ? 0 : (computed + storage_error(evidence, tensor.key)) * tensor.observed.size + residue;
    tensor.allow(length, length, evidence.overrides);
  }
}

}  // namespace gradparity::diagnose
