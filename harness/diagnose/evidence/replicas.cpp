#include "harness/diagnose/evidence/replicas.h"

#include <algorithm>

#include "harness/compare/viewed_tensor.h"
#include "harness/core/parallel.h"
#include "harness/diagnose/evidence/rows.h"

namespace gradparity::diagnose::evidence {
namespace {

bool is_weight(Kind kind) { return kind == Kind::param || kind == Kind::updated; }
bool has_equal_replicas(const Tensor& tensor) { return tensor.layout().distinct.size() == 1; }

std::vector<Joined> join_all(const Step& step, const Strings& keys) {
  std::vector<std::optional<Joined>> read(keys.size());
  parallel_for(keys.size(), [&](std::size_t i) { read[i] = joined(step, keys[i]); });
  std::vector<Joined> all;
  for (auto& one : read) {
    if (one) all.push_back(std::move(*one));
  }
  return all;
}

// Replicas that get the same gradients, bit for bit, have no rounding by which their weights could drift apart.
Anomalies anomalies_in(const Step& step, const std::vector<Joined>& tensors, bool same_gradients) {
  const bool skipped = std::ssize(step.skipped()) == step.ranks();
  const double computed =
      margin::kReplicaShare * NoiseModel::assumed(noise::rounding_of(step).compute, step.keys(Kind::grad).size()).limit;
  const double copied = margin::kOneOperation * unit_roundoff(DType::fp32);
  Anomalies found;
  std::map<std::pair<Stage, std::string>, Strings> disagreeing;  // by stage and axis
  for (const Joined& one : tensors) {
    const Kind kind = capture::kind(one.key);
    const Stage stage = stage_of(kind);
    const double spread = compare::spread(*one.tensor);
    if (!std::isfinite(one.norm + spread) && !skipped) found.non_finite.push_back(one);
    const bool exact = (stage == Stage::state && step.number() == 0) || (is_weight(kind) && same_gradients);
    const double allowed = (stage == Stage::data ? 0 : exact ? copied : computed) * one.norm;
    // Scalars differ with the batch, and norms have their own check.
    if (capture::is_nameless(kind) || kind == Kind::other || !(spread > allowed)) continue;
    if (const AxisNames axes = disagreeing_axes(*one.tensor, step, allowed); !axes.empty())
      disagreeing[{stage, axes[0]}].push_back(one.key);
  }
  if (disagreeing.empty()) return found;
  std::tie(found.stage, found.axis) = disagreeing.begin()->first;
  found.disagreeing = disagreeing.begin()->second;
  return found;
}

}  // namespace

std::optional<Joined> joined(const Step& step, const std::string& key) {
  TensorPtr tensor = whole_tensor(capture::has_rows(capture::kind(key)) ? nullptr : &step, key, step.shape(key));
  if (auto view = tensor ? std::nullopt : view_rows(step, key, {}); view && view->complete()) {
    tensor = compare::tensor_of(std::move(*view));
  }
  return tensor ? std::optional(Joined{key, tensor, tensor->norm(0, 2)}) : std::nullopt;
}

Replicas check_all_replicas(const Step& step, const Overrides& overrides) {
  Strings keys = step.keys();
  std::erase_if(
      keys, [&](const std::string& key) { return overrides.ignores(key) || capture::kind(key) == Kind::local_grad; });
  std::vector<Joined> shared, buffers, gradients;
  for (const Joined& one : join_all(step, keys)) {
    const Kind kind = capture::kind(one.key);
    if (kind == Kind::grad) gradients.push_back(one);
    const bool is_buffer = kind == Kind::buffer || kind == Kind::updated_buffer;
    (is_buffer && std::isfinite(one.norm) ? buffers : shared).push_back(one);
  }
  const bool same = std::ranges::all_of(gradients, [](const Joined& one) { return has_equal_replicas(*one.tensor); });
  return {anomalies_in(step, shared, same), anomalies_in(step, buffers, same), gradients,
          same && step.has_stepped() && !step.keys(Kind::clipped).empty()};
}

// A comparison has seen to all of its key, but for the weights of replicas with equal gradients, which must be equal.
Replicas check_open_replicas(const Step& step, const Compared& compared, const Overrides& overrides) {
  Strings open;
  bool same = true;
  for (const std::string& key : step.keys()) {
    const Kind kind = capture::kind(key);
    if (const auto found = compared.find(key); found != compared.end()) {
      const auto [tensor, overridden] = found->second;
      same = same && (kind != Kind::grad || has_equal_replicas(*tensor));
      if (overridden || !is_weight(kind) || has_equal_replicas(*tensor)) continue;
    }
    if (!capture::is_per_microbatch(kind) && kind != Kind::local_grad && !overrides.ignores(key)) open.push_back(key);
  }
  std::vector<Joined> trained, others;
  for (const Joined& one : join_all(step, open)) {
    const Kind kind = capture::kind(one.key);
    same = same && (kind != Kind::grad || has_equal_replicas(*one.tensor));
    (is_weight(kind) || kind == Kind::grad || kind == Kind::clipped ? trained : others).push_back(one);
  }
  if (!same) std::erase_if(trained, [&](const Joined& one) { return compared.contains(one.key); });
  return {anomalies_in(step, trained, same),
          anomalies_in(step, others, same),
          {},
          same && !compared.empty() && !step.keys(Kind::clipped).empty()};
}

}  // namespace gradparity::diagnose::evidence
