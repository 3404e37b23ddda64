// A gradient was reduced once more after it was complete: the trace says so, or different shards hold one sum.

#include <algorithm>

#include "harness/diagnose/evidence/repeated_values.h"
#include "harness/diagnose/rules/rule.h"
#include "harness/diagnose/trace.h"

namespace gradparity::diagnose::rules {
namespace {

double norm_of(const std::vector<double>& values) {
  return compare::moments_of(values.data(), values.data(), values.size()).norm();
}

// A stretch may be off by its share of the tensor's allowance, or by the tensor's bound if its values are large.
double allowed_at(const Occurrence& occurrence) {
  const Comparison& tensor = *occurrence.tensor;
  const double share = static_cast<double>(occurrence.expected.size()) / static_cast<double>(tensor.tensor->size());
  return std::max(tensor.allowed * std::sqrt(share), tensor.bound() * norm_of(occurrence.expected));
}

// Whether the stretch holds a multiple of the sum of what its repeats along these axes should hold.
std::optional<double> summed_factor(const RepeatedValues& repeats, const Step& step, const AxisNames& axes) {
  std::vector<double> sum = repeats.own.expected;
  double limit = allowed_at(repeats.own);
  bool other_shard = false;
  for (const auto& [peer, occurrence] : repeats.others) {
    if (step.leader(peer, axes) != step.leader(repeats.rank, axes)) continue;
    other_shard = other_shard || occurrence.other_shard;
    limit = std::hypot(limit, allowed_at(occurrence));
    std::ranges::transform(sum, occurrence.expected, sum.begin(), std::plus{});
  }
  if (!other_shard) return std::nullopt;
  std::vector<MeshFactor> factors = mesh_factors(step);
  factors.push_back({1, ""});
  std::optional<double> best;
  double nearest = margin::kWellExplained * norm_of(repeats.values);
  for (const MeshFactor& factor : factors) {
    std::vector<double> scaled = sum;
    for (double& value : scaled) value *= factor.value;
    const double distance = compare::moments_of(repeats.values.data(), scaled.data(), scaled.size()).distance();
    if (distance > std::min(margin::kStretch * limit * factor.value, nearest)) continue;
    best = factor.value;
    nearest = distance;
  }
  return best;
}

Answer from_values(const Evidence& evidence, const Selection& suspects) {
  const Step& step = evidence.candidate();
  const std::vector<RepeatedValues> found = find_repeated_values(suspects, evidence.gradients, step.ranks());
  for (const AxisNames& axes : subsets_of(step.axes())) {
    std::set<std::string> mixed;
    std::optional<double> factor;
    for (const RepeatedValues& repeats : found) {
      const auto here = summed_factor(repeats, step, axes);
      if (!here) continue;
      if (std::ssize(repeats.values) >= margin::kLeastRecurring || !evidence.noise.rounding().narrow()) factor = here;
      mixed.insert(repeats.own.tensor->key);
      for (const auto& [peer, occurrence] : repeats.others) mixed.insert(occurrence.tensor->key);
    }
    if (!factor) continue;
    Finding finding{.cause = Cause::double_reduction, .tensors = keys_of(suspects), .axis = axes[0]};
    std::erase_if(finding.tensors, [&](const std::string& key) { return !mixed.contains(key); });
    finding.message = fmt::format("the shards of {} were reduced again over {}",
                                  counted(finding.tensors.size(), "gradient"), name_axes(axes));
    finding.notes.push_back(fmt::format("different shards hold the same values: the {} of the reference's shards",
                                        *factor < 1 ? "mean" : "sum"));
    return finding;
  }
  return std::nullopt;
}

}  // namespace

std::vector<double> second_sums(const Step& step, const std::string& axis) {
  std::vector<double> sizes;
  for (const AxisNames& axes : subsets_of(step.axes())) {
    if (std::ranges::count(axes, axis) > 0) sizes.push_back(step.mesh().size(axes));
  }
  return sizes;
}

Answer twice_in_trace(const Step& step, bool gradients_differ) {
  const auto twice = reduced_twice(step);
  if (!twice || !(twice->certain || gradients_differ)) return std::nullopt;
  return Finding{.cause = Cause::double_reduction,
                 .tensors = twice->keys,
                 .axis = twice->axis,
                 .message = fmt::format("{} reduced twice over axis {}",
                                        with_verb(twice->keys.size(), "gradient", "was", "were"), twice->axis),
                 .notes = {"the recorded collectives have two reductions of each over that axis in one microbatch"}};
}

Answer own::reduced_twice(const Question& asked) { return twice_in_trace(asked.step(), false); }

Answer double_reduction(const Question& asked) {
  const Evidence& evidence = asked.evidence;
  const Selection& suspects = asked.suspects;
  const Step& step = evidence.candidate();
  // A trace without microbatches or keys counts only if the values show a second sum too.
  const auto twice = reduced_twice(step);
  const auto summed_again = [&](const Comparison* tensor) {
    const auto by = [&](double size) { return tensor->explained_by(tensor->baseline() * size, size); };
    return std::ranges::count(twice->keys, tensor->key) > 0 && std::ranges::any_of(second_sums(step, twice->axis), by);
  };
  if (Answer finding = twice_in_trace(step, twice && std::ranges::any_of(suspects, summed_again))) {
    std::erase_if(finding->tensors, [&](const std::string& key) { return evidence.overrides.ignores(key); });
    if (suspects.empty())
      finding->notes.emplace_back(
          "the values are within their bounds, as they are when a mean of equal replicas is taken again");
    if (!finding->tensors.empty()) return finding;
  }
  return from_values(evidence, suspects);
}

}  // namespace gradparity::diagnose::rules
