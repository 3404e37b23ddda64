// The trace has gradients reduced in a narrower dtype than intended.

#include <algorithm>

#include "harness/diagnose/rules/cast/detectors.h"
#include "harness/diagnose/trace.h"

namespace gradparity::diagnose::rules::cast {
namespace {

// If so, the narrow call carries something else, such as the gradients of features that a contrastive loss gathered.
bool wider_calls_carry_all(const Step& step, const capture::Record& record, const Collective& call) {
  Index left = 0;
  for (const std::string& key : step.keys(Kind::grad)) left += elements(step.shape(key));
  for (const Collective& other : *record.collectives) {
    const bool is_wider = other.dtype && is_float(*other.dtype) && narrower(*call.dtype, *other.dtype);
    const bool is_beside = other.axes == call.axes && other.microbatch >= call.microbatch;
    if (is_wider && is_beside && reduces_gradients(other, step.mesh())) left -= other.elements.value_or(0);
  }
  return left <= 0;
}

}  // namespace

Answer in_reduction(const Question& asked) {
  if (asked.stage != Stage::gradients) return std::nullopt;
  const Step& step = asked.step();
  const Overrides& overrides = asked.evidence.overrides;
  const DType compute = noise::compute_dtype(step);
  const AxisNames data = step.axes(&Axis::splits_tokens);
  // Ranks with other positions or experts also sum the gradients of activations.
  AxisNames apart = step.axes(Role::data);
  for (const std::string& axis : step.axes(&Axis::splits_model)) std::erase(apart, axis);
  const Declared declared(step);
  std::set<std::string> keys;
  std::set<DType> unnamed;
  std::map<std::string, DType> intended;  // since every rank asks of each key
  std::optional<Witness> first;
  DType wanted = DType::fp32;
  for (const capture::Record& record : step.records()) {
    if (!record.collectives) continue;
    for (const Collective& call : *record.collectives) {
      if (!reduces_gradients(call, step.mesh()) || !call.dtype || !is_float(*call.dtype)) continue;
      // In the backward pass a tensor axis sums activations' gradients, and some weights', in the compute dtype.
      const bool over_data = std::ranges::find_first_of(call.axes, data) != call.axes.end();
      if (!over_data && call.phase != "sync" && !narrower(*call.dtype, compute)) continue;
      Strings carried = gradient_keys(call, step);
      // A large reduction over a data axis in the backward pass carries gradients, even if it doesn't say which.
      const bool over_rows = std::ranges::find_first_of(call.axes, apart) != call.axes.end();
      const bool anonymous =
          call.keys.empty() && over_rows && !call.phase.empty() && call.elements.value_or(0) > margin::kLeastAnonymous;
      if (anonymous && step.first().precision.overrides.empty() && unnamed.insert(*call.dtype).second &&
          !wider_calls_carry_all(step, record, call))
        carried = step.keys(Kind::grad);
      for (const std::string& key : carried) {
        const auto [known, fresh] = intended.try_emplace(key);
        if (fresh) known->second = declared.of(key).reduce.value_or(step.dtype(key));
        const DType reduce = known->second;
        if (!loses(*call.dtype, reduce) || overrides.ignores(key)) continue;
        if (!first) std::tie(first, wanted) = std::pair(Witness{{record.rank}, call}, reduce);
        keys.insert(key);
      }
    }
  }
  if (!first) return std::nullopt;
  Strings ordered = step.keys(Kind::grad);
  std::erase_if(ordered, [&](const std::string& key) { return !keys.contains(key); });
  Finding finding = finding_for(
      ordered,
      fmt::format("{} reduced in {} where {} is intended", with_verb(keys.size(), "gradient", "was", "were"),
                  name_of(*first->call.dtype), name_of(wanted)),
      "the recorded collectives have " + describe(first->call));
  finding.axis = step.mesh().wide(first->call.axes)[0];
  return finding;
}

// Weights or activations crossed the wire in less than anything is meant to compute in.
Answer in_transfer(const Question& asked) {
  const Evidence& evidence = asked.evidence;
  const Step& step = evidence.candidate();
  const bool forward = asked.stage == Stage::forward;
  const Selection suspects = failing(asked.tensors);
  if (!is_computed(asked.stage) || suspects.empty() || step.first().precision.float8) return std::nullopt;
  for (const capture::Record& record : step.records()) {
    if (!record.collectives) continue;
    for (const Collective& call : *record.collectives) {
      if (call.phase != "forward" && (forward || call.phase != "backward")) continue;
      const double roundoff = call.dtype && step.mesh().size(call.axes) > 1 ? unit_roundoff(*call.dtype) : 0;
      // A gradient may be meant to travel narrow, and a difference far beyond the type's rounding has another cause.
      const bool declared_narrow = reduces_gradients(call, step.mesh()) && roundoff <= evidence.noise.rounding().sum;
      if (roundoff <= evidence.noise.rounding().compute || declared_narrow) continue;
      if (!(suspects[0]->error() <= NoiseModel::assumed(roundoff, asked.tensors.size()).limit)) continue;
      Finding finding = finding_for(
          keys_of(suspects),
          fmt::format("values were sent in {} where {} is intended", name_of(*call.dtype), name_of(evidence.compute)),
          "the recorded collectives have " + describe(call));
      finding.axis = step.mesh().wide(call.axes)[0];
      finding.collectives = {{{record.rank}, call}};
      return finding;
    }
  }
  return std::nullopt;
}

}  // namespace gradparity::diagnose::rules::cast
