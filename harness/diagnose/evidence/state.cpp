#include <algorithm>

#include "harness/diagnose/evidence/parts.h"

namespace gradparity::diagnose::evidence {
namespace {

double storage_error(const Evidence& evidence, const Comparison& tensor) {
  return NoiseModel::copied(evidence.reference().dtype(tensor.key), evidence.candidate().dtype(tensor.key)) *
         tensor.observed.size;
}

// How far the reference's weight moves in this step or, where that is not recorded, a generous guess.
double update_of(const Evidence& evidence, const Comparison& weight) {
  const auto after = whole_values(&evidence.reference(), sibling(Kind::updated, weight.key), weight.tensor->shape());
  return after ? compare::moments(*after, weight.reference).distance() : margin::kGenerousUpdate * weight.observed.size;
}

// How far apart correct runs may be after steps that nobody saw. Single tensors vary too much, so the weights share
// one allowance, and have none if together they exceed it.
double unseen_drift(const Evidence& evidence, const Comparisons& state) {
  double apart = 0, moved = 0;
  for (const Comparison& weight : state) {
    if (weight.kind() != Kind::param) continue;
    apart = std::hypot(apart, std::max(0.0, weight.distance - storage_error(evidence, weight)));
    moved = std::hypot(moved, update_of(evidence, weight));
  }
  const double moves = static_cast<double>(evidence.step()) * evidence.noise.unseen_update() +
                       margin::kCarried * static_cast<double>(evidence.history.unmatched_skips);
  const double allowed = moves * moved;
  return apart <= allowed ? allowed : 0;
}

void bound_later_weights(const Evidence& evidence, Comparisons& state) {
  std::optional<double> unseen;
  for (Comparison& weight : state) {
    if (weight.kind() != Kind::param) continue;
    const double stored = storage_error(evidence, weight);
    const auto before = evidence.history.weight_distance.find(capture::name_in(weight.key));
    const bool seen = before != evidence.history.weight_distance.end();
    double length = stored;
    if (seen) {
      length += margin::kCarried * before->second;
    } else if (weight.distance > stored) {
      if (!unseen) unseen = unseen_drift(evidence, state);
      length += *unseen;
    }
    // Replicas drift apart only if they compute their gradients independently, and then no further than other runs.
    const double small = std::sqrt(evidence.noise.rounding().compute) * weight.observed.size;
    weight.peak = 0;  // a flipped sign is a large error in one element
    allow(weight, length, std::min(2 * length, seen ? HUGE_VAL : stored + small), evidence.overrides);
  }
}

// By the optimizers' own count, the steps that were taken before the captures' step 0.
double steps_before(const Comparisons& state) {
  double steps = 0;
  for (const Comparison& slot : state) {
    if (slot.kind() == Kind::state && slot.key.ends_with("/step") && slot.tensor->size() == 1)
      steps = std::max(steps, slot.observed.size);
  }
  return steps;
}

// Each run may have taken those steps itself, or both have loaded one checkpoint. So that a lossy checkpoint still
// shows, only fp32's rounding is allowed for, whatever the runs compute in.
double earlier_rounding(const Evidence& evidence, const Comparison& tensor, double steps, std::size_t tensors) {
  if (steps == 0 || tensor.tensor->size() == 1 || tensor.distance == 0) return 0;
  const double roundoff = std::min(unit_roundoff(DType::fp32), evidence.noise.rounding().compute);
  const double limit = NoiseModel::assumed(roundoff, tensors).limit;
  if (tensor.kind() == Kind::state) return limit * tensor.observed.size;
  return tensor.kind() == Kind::param ? limit * std::min(tensor.observed.size, steps * update_of(evidence, tensor)) : 0;
}

// The reference's loop has seen one rank's rows, and the candidate's has shared all ranks', or counted each one's own.
bool is_of_other_rows(const std::string& key, const Tensor& own, const Step& reference) {
  return std::ranges::count(reference.first().of_one_rank, key) > 0 &&
         (own.layout().distinct.size() == 1 || !is_float(reference.dtype(key)));
}

}  // namespace

Comparisons compare_state(const Evidence& so_far) {
  Strings keys = so_far.reference().keys();
  std::erase_if(keys, [&](const std::string& key) {
    const Kind kind = capture::kind(key);
    const bool judged_before = kind == Kind::state && so_far.history.steps > 0;  // by the updates that it gave
    return !capture::is_state(kind) || judged_before || so_far.overrides.ignores(key);
  });
  Comparisons state = pair_up_all(so_far.reference(), so_far.candidate(), keys);
  std::erase_if(state, [](const Comparison& pair) { return !pair.tensor->layout().complete; });
  measure_all(state);
  if (so_far.step() > 0) {
    bound_later_weights(so_far, state);
    return state;
  }
  const double steps = steps_before(state);
  for (Comparison& tensor : state) {
    const double stored = storage_error(so_far, tensor);
    allow(tensor, stored + earlier_rounding(so_far, tensor, steps, state.size()), stored, so_far.overrides);
  }
  return state;
}

Strings counters_of_one_rank(const Evidence& so_far) {
  Strings keys = so_far.reference().first().of_one_rank;
  std::erase_if(keys, [&](const std::string& key) {
    const auto pair = pair_up(so_far.reference(), so_far.candidate(), key);
    return !pair || pair->tensor->layout().distinct.size() == 1 || is_float(so_far.reference().dtype(key));
  });
  return keys;
}

Strings sum_counters(Comparisons& state, const Evidence& so_far) {
  Strings keys;
  const AxisNames axes = so_far.candidate().axes(&Axis::splits_tokens);
  for (Comparison& buffer : state) {
    const bool counted = buffer.kind() == Kind::updated_buffer || (buffer.kind() == Kind::buffer && so_far.step() > 0);
    if (!counted || axes.empty() || buffer.distance == 0) continue;
    Comparison summed{.key = buffer.key, .tensor = buffer.tensor->summed_over(axes), .reference = buffer.reference};
    measure(summed);
    // Counts are whole numbers, and so add up exactly.
    if (summed.distance != 0) continue;
    buffer = std::move(summed);
    keys.push_back(buffer.key);
  }
  return keys;
}

double drift_of(const Evidence& so_far) {
  if (so_far.step() == 0 || so_far.history.failed || !failing(so_far.state).empty()) return 0;
  noise::Drift own, measured;
  for (const Comparison& weight : so_far.state) {
    if (weight.kind() != Kind::param || so_far.history.idle.contains(capture::name_in(weight.key))) continue;
    const bool is_matrix = weight.tensor->shape().size() > 1;
    own.add(weight.distance, weight.observed.size, is_matrix);
    const auto truth = whole_values(so_far.baseline_truth(), weight.key, weight.tensor->shape());
    if (truth && weight.distance > 0) {
      measured.add(compare::moments(weight.reference, *truth).distance(), weight.observed.size, is_matrix);
    }
  }
  if (own.size == 0) return so_far.noise.assumed_drift(so_far.step(), so_far.measured());
  // Where the reference drifted from the truth too, its measured noise already holds that much.
  return std::max(0.0, own.effect() - margin::kCarried * measured.effect());
}

void bound_statistics(Comparisons& state, const Evidence& so_far, const NoiseModel& drifted) {
  if (so_far.step() == 0) return;
  const auto root = [](const Comparison& tensor) { return std::sqrt(static_cast<double>(tensor.tensor->size())); };
  double magnitude = 0;
  for (const Comparison& tensor : state) {
    if (tensor.kind() == Kind::state && root(tensor) > 1) {
      magnitude = std::max(magnitude, tensor.observed.size / root(tensor));
    }
  }
  const double computed = drifted.with({.tensors = state.size()}).statistic();
  for (Comparison& tensor : state) {
    if (tensor.kind() == Kind::param) continue;
    const bool of_optimizer = tensor.kind() == Kind::state;
    // PyTorch keeps an optimizer's step count as a float.
    const bool counts_steps =
        of_optimizer && root(tensor) == 1 && tensor.observed.size == static_cast<double>(so_far.step());
    const bool counter = counts_steps || !is_float(so_far.reference().dtype(tensor.key));
    // The moments of a gradient that cancels to zero are rounding residue themselves.
    const double residue = of_optimizer ? drifted.rounding().compute * magnitude * root(tensor) : 0;
    const double length = counter ? 0 : computed * tensor.observed.size + storage_error(so_far, tensor) + residue;
    allow(tensor, length, length, so_far.overrides);
  }
}

Comparisons compare_updated_buffers(const Evidence& so_far) {
  const Step &reference = so_far.reference(), &candidate = so_far.candidate();
  Comparisons buffers;
  for (const std::string& key : reference.keys(Kind::updated_buffer)) {
    const std::string before_key = sibling(Kind::buffer, key);
    if (so_far.overrides.ignores(key) || so_far.overrides.ignores(before_key)) continue;
    // The reference went on from one rank's count, so the ranks' sum is no longer its own.
    if (so_far.runs.copy_weights() && so_far.history.counters.contains(key)) continue;
    auto pair = pair_up(reference, candidate, key);
    if (!pair || !pair->tensor->layout().complete) continue;
    // One whole number that all ranks share counts passes or steps, of which two runs may make different numbers.
    const bool is_shared = pair->tensor->layout().distinct.size() == 1;
    if (is_shared && !is_float(reference.dtype(key)) && pair->tensor->size() == 1) continue;
    if (is_of_other_rows(key, *pair->tensor, reference)) continue;
    measure(*pair);
    const auto before = whole_values(&reference, before_key, pair->tensor->shape());
    const double change = before ? compare::moments(pair->reference, *before).distance() : pair->observed.size;
    const auto start = std::ranges::find(so_far.state, before_key, &Comparison::key);
    const double stored = stored_roundoff(reference, candidate, key);
    const double length = so_far.noise.statistic() * change + margin::kOneOperation * stored * pair->observed.size +
                          (start == so_far.state.end() ? 0 : margin::kCarried * start->distance);
    pair->peak = 0;
    allow(*pair, length, length, so_far.overrides);
    buffers.push_back(std::move(*pair));
  }
  return buffers;
}

RowMatches match_all_rows(const Evidence& so_far) {
  const auto rows_of = [&](const Step* run) {
    return run != nullptr ? match_rows(so_far.reference(), *run, so_far.overrides) : RowMatch{};
  };
  const bool has_truth = so_far.measured() || so_far.truth == Truth::far;
  return {rows_of(&so_far.candidate()), rows_of(has_truth ? so_far.runs.truth.get() : nullptr),
          rows_of(so_far.runs.repeat.get())};
}

Comparisons compare_fixed_inputs(const Evidence& so_far) {
  const Step &reference = so_far.reference(), &candidate = so_far.candidate();
  Comparisons inputs;
  for (const std::string& key : reference.keys(Kind::input)) {
    if (!candidate.has(key) || candidate.pieces(key).front().entry->row_dim || so_far.overrides.ignores(key)) continue;
    auto pair = pair_up(reference, candidate, key);
    if (!pair || !view_rows(candidate, key, {})) continue;
    measure(*pair);
    // Equal shares of a count, such as the batch's size, are the ranks' own too.
    const double share =
        1.0 * reference.mesh().size(&Axis::splits_tokens) / candidate.mesh().size(&Axis::splits_tokens);
    const bool is_share = share != 1 && std::abs(pair->direct.fit() / share - 1) < margin::kSameNumber;
    if (pair->tensor->size() == 1 && is_share) continue;
    const double length = stored_roundoff(candidate, reference, key) * pair->observed.size;
    allow(*pair, length, length, so_far.overrides);
    inputs.push_back(std::move(*pair));
  }
  return inputs;
}

}  // namespace gradparity::diagnose::evidence
