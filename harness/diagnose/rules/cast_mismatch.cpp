// Something is in a narrower type than meant: by its dtype, by the ledger, or by the bits of its values.

#include <algorithm>

#include "harness/compare/bits.h"
#include "harness/diagnose/ledger.h"
#include "harness/diagnose/rules.h"
#include "harness/diagnose/wording.h"

namespace gradparity::diagnose::rules {
namespace {

using capture::Precision;
using capture::PrecisionOverride;

// What is declared for a name: the last override that covers it, or else the run's.
std::optional<DType> declared(const Step& step, const std::string& name, std::optional<DType> Precision::* general,
                              std::optional<DType> PrecisionOverride::* special) {
  std::optional<DType> type = step.first().precision.*general;
  for (const PrecisionOverride& item : step.first().precision.overrides) {
    if (item.*special && covers(item.pattern, name)) type = item.*special;
  }
  return type;
}

// fp16 has more bits than bf16, but loses its range.
bool loses(DType used, DType wanted) {
  return is_float(wanted) && (narrower(used, wanted) || (used == DType::fp16 && wanted == DType::bf16));
}

// The narrowest dtype in which the candidate may keep this key.
DType meant(const Evidence& evidence, const std::string& key) {
  const Step &reference = evidence.reference(), &candidate = evidence.candidate();
  const std::string kind = capture::kind_of(key), name = capture::name_in(key);
  DType type = reference.has(key) ? reference.dtype(key) : candidate.dtype(key);
  const auto allow = [&](std::optional<DType> other) {
    if (other && narrower(*other, type)) type = *other;
  };
  const auto compute = declared(candidate, name, &Precision::compute, &PrecisionOverride::compute);
  if (capture::has_rows(kind)) {
    if (compute != declared(reference, name, &Precision::compute, &PrecisionOverride::compute)) allow(compute);
    return type;
  }
  const auto master = declared(candidate, name, &Precision::master, &PrecisionOverride::master);
  allow(master);
  // With no master weights declared, weights may be kept in the compute dtype, but buffers have their own.
  if (!master && kind != "buffer" && compute != evidence.reference_compute) allow(compute);
  if (kind == "buffer" && evidence.compute != DType::fp64) allow(DType::fp32);
  if (kind == "grad" || kind == "clipped") {
    const auto reduce = declared(candidate, name, &Precision::reduce, &PrecisionOverride::reduce);
    allow(reduce);
    allow(candidate.first().precision.accumulate);
    if (!reduce && !master) allow(compute);
  }
  // A run that declares nothing means what it stores.
  if (candidate.first().precision == Precision{} && kind != "buffer") allow(evidence.compute);
  return type;
}

Finding finding_for(const Strings& keys, std::string message, std::string note) {
  Finding finding{.cause = "cast_mismatch", .tensors = keys, .message = std::move(message), .notes = {std::move(note)}};
  if (capture::has_rows(capture::kind_of(keys[0]))) {
    // What comes later only inherits the cast.
    finding.tensors.resize(1);
    finding.module = capture::name_in(keys[0]);
    finding.message = fmt::format("{}, first at {}", finding.message, *finding.module);
  }
  return finding;
}

// A dtype that differs only in how the two writers store the same values.
bool harmless(const Comparison& tensor, DType stored) {
  if (tensor.key.starts_with("buffer/")) return tensor.distance == 0;
  if (!capture::has_rows(capture::kind_of(tensor.key))) return false;
  const std::vector<double> expected = compare::sample(tensor.reference, true).values;
  return compare::count_exact(expected, stored) == std::ssize(expected);
}

Answer by_dtype(const Evidence& evidence, const Comparisons& stage) {
  const Step& candidate = evidence.candidate();
  Strings keys;
  for (const Comparison& tensor : stage) {
    if (!candidate.has(tensor.key) || tensor.overridden || tensor.key.starts_with("state/")) continue;
    const DType stored = candidate.dtype(tensor.key);
    if (loses(stored, meant(evidence, tensor.key)) && !harmless(tensor, stored)) keys.push_back(tensor.key);
  }
  if (keys.empty()) return std::nullopt;
  const Comparison& first = *find(stage, keys[0]);
  return finding_for(keys,
                     fmt::format("values are kept in {} where {} is meant", name_of(candidate.dtype(keys[0])),
                                 name_of(meant(evidence, keys[0]))),
                     fmt::format("{} is stored so, with an error of {}", first.key, scientific(first.error())));
}

Answer by_ledger(const Evidence& evidence) {
  const Step& step = evidence.candidate();
  const AxisNames data = step.axes(Role::data);
  std::set<std::string> keys;
  std::set<DType> unnamed;
  std::optional<Witness> first;
  DType wanted = DType::fp32;
  for (const capture::Record& record : step.records()) {
    if (!record.collectives) continue;
    for (const Collective& call : *record.collectives) {
      if (!reduces_gradients(call, step.mesh()) || !call.dtype || !is_float(*call.dtype)) continue;
      // In the backward pass a tensor axis sums activations' gradients, and some weights', in the compute dtype.
      const bool over_data = std::ranges::find_first_of(call.axes, data) != call.axes.end();
      if (!over_data && call.phase != "sync" && !narrower(*call.dtype, evidence.compute)) continue;
      Strings carried = gradient_keys(call, step);
      // A large reduction over a data axis in the backward pass carries gradients, even if it doesn't say which.
      const bool anonymous = call.keys.empty() && over_data && !call.phase.empty() && call.elements.value_or(0) > 16;
      if (anonymous && step.first().precision.overrides.empty() && unnamed.insert(*call.dtype).second)
        carried = step.keys("grad");
      for (const std::string& key : carried) {
        const DType reduce = declared(step, capture::name_in(key), &Precision::reduce, &PrecisionOverride::reduce)
                                 .value_or(step.dtype(key));
        if (!loses(*call.dtype, reduce) || evidence.overrides.ignores(key)) continue;
        if (!first) std::tie(first, wanted) = std::pair(Witness{{record.rank}, call}, reduce);
        keys.insert(key);
      }
    }
  }
  if (!first) return std::nullopt;
  Strings ordered = step.keys("grad");
  std::erase_if(ordered, [&](const std::string& key) { return !keys.contains(key); });
  Finding finding =
      finding_for(ordered,
                  fmt::format("{} reduced in {} where {} is meant", with_verb(keys.size(), "gradient", "was", "were"),
                              name_of(*first->call.dtype), name_of(wanted)),
                  "the ledger has " + describe(first->call));
  finding.axis = step.mesh().wide(first->call.axes)[0];
  return finding;
}

// Weights or activations that crossed the wire in less than anything is meant to compute in.
Answer by_narrow_transfer(const Evidence& evidence, const Comparisons& stage) {
  const Step& step = evidence.candidate();
  const bool forward = &stage == &evidence.forward;
  const Suspects suspects = failing(stage);
  if (suspects.empty() || step.first().precision.float8) return std::nullopt;
  for (const capture::Record& record : step.records()) {
    if (!record.collectives) continue;
    for (const Collective& call : *record.collectives) {
      if (call.phase != "forward" && (forward || call.phase != "backward")) continue;
      const double roundoff = call.dtype && step.mesh().size(call.axes) > 1 ? unit_roundoff(*call.dtype) : 0;
      // A gradient may be meant to travel narrow, and a difference far beyond the type's rounding has another cause.
      const bool declared_narrow = reduces_gradients(call, step.mesh()) && roundoff <= evidence.rounding.sum;
      if (roundoff <= evidence.rounding.compute || declared_narrow) continue;
      if (!(suspects[0]->error() <= compare::dtype_bound(roundoff, stage.size()))) continue;
      Finding finding = finding_for(
          keys_of(suspects),
          fmt::format("values were sent in {} where {} is meant", name_of(*call.dtype), name_of(evidence.compute)),
          "the ledger has " + describe(call));
      finding.axis = step.mesh().wide(call.axes)[0];
      finding.collectives = {{{record.rank}, call}};
      return finding;
    }
  }
  return std::nullopt;
}

Answer by_underflow(const Evidence& evidence, const Comparisons& stage) {
  // Values may carry no more bits than the compute dtype has, whatever they are stored in.
  const DType compute = evidence.compute, wide = compute == DType::fp16 ? DType::fp32 : compute;
  Strings keys;
  compare::GridCount shown;
  for (const Comparison& tensor : stage) {
    if (!evidence.candidate().has(tensor.key) || tensor.overridden) continue;
    const std::vector<double> values = compare::sample(tensor.candidate(), true).values;
    const auto grid = compare::count_on_fp16_grid(values, wide);
    // Where two terms cancel, what is left lies on their grid. In bf16 that is as coarse as fp16's unless the terms are
    // small too, which they are about as often as any value is.
    const double telling = wide == DType::bf16 ? 1.0 * grid.small * grid.small / std::ssize(values) : grid.small;
    if (!(telling >= 12) || grid.on_grid < grid.small || (tensor.ok && (compute == DType::fp16 || tensor.negligible())))
      continue;
    const auto expected = compare::count_on_fp16_grid(compare::sample(tensor.reference, false).values, wide);
    // Sums of larger values that cancel lie on the grid too, as the reference's share of such values shows.
    const double chance = static_cast<double>(expected.on_grid + 1) / static_cast<double>(expected.small + 2);
    if (chance > 0.5 || std::pow(chance, grid.small) > 1e-9) continue;
    if (keys.empty()) shown = grid;
    keys.push_back(tensor.key);
  }
  if (keys.empty()) return std::nullopt;
  Finding finding = finding_for(
      keys, "values underflowed in fp16",
      fmt::format(
          "all {} small non-zero values sampled from {} are multiples of 2^-24, and the reference's are not ({})",
          shown.small, keys[0], against_bound(*find(stage, keys[0]))));
  finding.help =
      "something runs in fp16 without loss scaling: look for an autocast region, whose default is fp16, or a cast";
  return finding;
}

// How many of a tensor's sampled values a narrow type holds exactly.
struct Bits {
  const Comparison* tensor;
  Index values = 0, exact = 0, expected_values = 0, expected_exact = 0;
  bool dense = false;

  // A value has no further bits by chance once in 256 times or so.
  bool narrow() const { return values > 0 && exact == values; }
  bool reference_wide() const { return 2 * expected_exact < expected_values; }
};

Bits bits_of(const Evidence& evidence, const Comparison& tensor, DType type) {
  const auto own = compare::sample(tensor.candidate(), true), expected = compare::sample(tensor.reference, true);
  Bits bits{&tensor,
            std::ssize(own.values),
            compare::count_exact(own.values, type),
            std::ssize(expected.values),
            compare::count_exact(expected.values, type),
            100 * std::ssize(own.values) >= 99 * own.read};
  // A narrow sum that is then divided by 3 in a wide type gains bits, but only those of the third.
  const int ranks = evidence.candidate().mesh().size(Role::data);
  if (!bits.narrow() && ranks > 1 && tensor.key.starts_with("grad/") && type != DType::fp32) {
    bits.exact =
        std::max(bits.exact, compare::count_exact(own.values, type, ranks, evidence.candidate().dtype(tensor.key)));
  }
  return bits;
}

// Gradients that are computed narrow become wide only where a wide sum has several terms that are not zero.
bool sums_several(const Step& step) {
  const auto tokens = by_rank(step, "tokens");
  const auto busy =
      std::ranges::count_if(tokens, [](double count) { return count != 0; }) / step.mesh().size(Role::tensor);
  return (tokens.empty() ? step.mesh().size(Role::data) : busy) > 1;
}

Suspects narrow_sums(const Evidence& evidence, const std::vector<Bits>& all, DType type) {
  const Step& step = evidence.candidate();
  const bool accumulates = step.microbatches() > 1;
  Suspects pooled, single;
  Index values = 0, exact = 0;
  for (const Bits& bits : all) {
    // A gradient that differs may never have been summed at all.
    if (!bits.tensor->ok || !(sums_several(step) || (accumulates && bits.reference_wide()))) continue;
    pooled.push_back(bits.tensor);
    values += bits.values;
    exact += bits.exact;
    // One tensor alone is exact too if only one rank used it, but then it is the reference's bit for bit.
    const bool rounded_again =
        bits.tensor->direct.distance() > evidence.rounding.compute / 4 * bits.tensor->observed.size;
    if (bits.narrow() && bits.dense && bits.values >= 256 && rounded_again) single.push_back(bits.tensor);
  }
  const bool dense = std::ranges::any_of(all, [](const Bits& bits) { return bits.dense && bits.tensor->ok; });
  // Most sums of two bf16 values fit fp16 anyway, and in one tensor all of them may.
  if (type != evidence.compute && type == DType::fp16) {
    return dense && values >= 2048 && exact == values && pooled.size() == evidence.gradients.size() ? pooled
                                                                                                    : Suspects{};
  }
  if (dense && values >= 256 && exact == values && 2 * pooled.size() > all.size()) return pooled;
  return step.mesh().size(Role::tensor) == 1 && sums_several(step) ? single : Suspects{};
}

// A weight that stayed as it was says nothing of the type in which the update was made.
bool never_moved(const Step& step, const Comparison& tensor) {
  if (!tensor.key.starts_with("updated/")) return false;
  const auto before = whole_field(&step, "param/" + capture::name_in(tensor.key), tensor.view.shape());
  return before && compare::measure(tensor.candidate(), *before).dd == 0;
}

Answer by_bits(const Evidence& evidence, const Comparisons& stage, DType type) {
  const Step& step = evidence.candidate();
  std::vector<Bits> computed_narrow;
  Suspects rounded;
  for (const Comparison& tensor : stage) {
    if (!step.has(tensor.key) || tensor.overridden || !narrower(type, meant(evidence, tensor.key))) continue;
    const auto compute = declared(step, capture::name_in(tensor.key), &Precision::compute, &PrecisionOverride::compute);
    const bool gradient = tensor.key.starts_with("grad/");
    if ((gradient || capture::has_rows(capture::kind_of(tensor.key))) && compute && !narrower(type, *compute)) {
      const bool compressed = type == DType::fp16 && compare::starts_exact(tensor.candidate(), type);
      if (gradient && (type == *compute || compressed)) computed_narrow.push_back(bits_of(evidence, tensor, type));
      continue;
    }
    // A rounding can hide in the bound of an update, and in that of a gradient which is computed in fp16.
    const bool may_hide = tensor.key.starts_with("updated/") || (gradient && evidence.rounding.narrow());
    if (tensor.ok && !may_hide) continue;
    if (!gradient && !compare::starts_exact(tensor.candidate(), type)) continue;
    const Bits bits = bits_of(evidence, tensor, type);
    if (!bits.narrow() || bits.values < (tensor.ok ? 12 : 2) || !bits.reference_wide() || never_moved(step, tensor))
      continue;
    // Constants such as ones are exact in any type, so the values must also be the reference's, rounded.
    const compare::Moments apart = compare::measure(tensor.candidate(), tensor.reference);
    if (apart.distance() <= (gradient ? 32 : 8) * unit_roundoff(type) * apart.baseline()) rounded.push_back(&tensor);
  }
  if (rounded.empty()) rounded = narrow_sums(evidence, computed_narrow, type);
  if (rounded.empty()) return std::nullopt;
  return finding_for(keys_of(rounded),
                     fmt::format("values carry only {}'s bits where {} is meant", name_of(type),
                                 name_of(meant(evidence, rounded[0]->key))),
                     fmt::format("every non-zero value sampled from {} is exact in {}",
                                 counted(rounded.size(), "tensor"), name_of(type)));
}

}  // namespace

Answer cast_mismatch(const Evidence& evidence, const Comparisons& stage) {
  Answer finding = by_dtype(evidence, stage);
  if (!finding && &stage == &evidence.gradients) finding = by_ledger(evidence);
  const bool computed = &stage == &evidence.forward || &stage == &evidence.backward || &stage == &evidence.gradients;
  if (!finding && computed) finding = by_narrow_transfer(evidence, stage);
  // Clipped gradients and weights inherit their grid from the gradients.
  if (!finding && computed) finding = by_underflow(evidence, stage);
  for (DType type : {DType::bf16, DType::fp16, DType::fp32}) {
    if (!finding) finding = by_bits(evidence, stage, type);
  }
  return finding;
}

}  // namespace gradparity::diagnose::rules
