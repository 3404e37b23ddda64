// Replicas differ along an axis, and their sum or mean is the reference.

#include <algorithm>
#include <map>

#include "harness/compare/viewed_tensor.h"
#include "harness/diagnose/rules/rule.h"
#include "harness/noise/model.h"

namespace gradparity::diagnose::rules {
namespace {

struct Repair {
  AxisNames axes;
  int divisor = 1;  // 1 for a sum
  double distance = 0;
};

// Over several axes a framework may sum some and average the others.
std::optional<Repair> find_repair(const Comparison& tensor, const Step& step) {
  const AxisNames axes = disagreeing_axes(*tensor.tensor, step, margin::kNoticeable * tensor.allowed_spread);
  // One wrong replica among many right ones leaves their mean near the reference too, so the typical one is the
  // measure.
  std::vector<double> distances;
  for (std::size_t k = 0; k < tensor.tensor->layout().copies && !axes.empty(); ++k) {
    distances.push_back(compare::moments(tensor.tensor->copy(k), tensor.baseline()).distance());
  }
  const double typical = noise::median(distances);
  if (typical <= margin::kNoticeable * tensor.allowed) return std::nullopt;  // no further off than rounding takes it
  for (const AxisNames& subset : subsets_of(step.mesh().wide(axes))) {
    const TensorPtr summed = tensor.tensor->summed_over(subset);
    std::set<int> divisors{1};
    for (const AxisNames& averaged : subsets_of(subset)) divisors.insert(step.mesh().size(averaged));
    for (int divisor : divisors) {
      double distance = 0;
      for (std::size_t k : summed->layout().distinct) {
        distance = compare::larger(distance,
                                   compare::moments(summed->copy(k) * (1.0 / divisor), tensor.baseline()).distance());
      }
      if (distance <= tensor.allowed && distance < tensor.most_left * typical) return Repair{subset, divisor, distance};
    }
  }
  return std::nullopt;
}

// Empty where the cause's own help fits.
std::string sync_help(const Axis& axis, bool gradient) {
  if (axis.splits_layers()) return "a weight that is tied across stages needs an all-reduce (sum) over " + axis.name;
  if (axis.role == Role::context)
    return "ranks with different positions each have a term of every gradient; reduce over " + axis.name;
  if (axis.role == Role::data) return "";
  return (gradient
              ? "a replicated weight that sees only local heads or positions needs an all-reduce (sum) over "
              : "a row-parallel output, and the gradient of a column-parallel input, need an all-reduce (sum) over ") +
         axis.name;
}

struct Seen {
  enum class As : std::uint8_t { right, terms, wrong };
  As as = As::wrong;
  std::string key;
  AxisNames axes;    // over which the terms add up to the reference's
  double error = 0;  // of that sum
};

// Nothing where the candidate's cannot be laid beside the reference's, as a shard cannot.
std::optional<Seen> look_at(const Evidence& evidence, const std::string& key) {
  const Step& candidate = evidence.candidate();
  const std::string own_key = candidate.has(key) ? key : sibling(Kind::local_grad, key);
  const RowMatch& rows = evidence.rows.candidate;
  auto own = candidate.has(own_key) ? view_rows(candidate, own_key, rows) : std::nullopt;
  auto theirs = view_rows(evidence.reference(), key, {.state = rows.state});
  if (!own || !theirs || !own->complete() || !theirs->complete()) return std::nullopt;
  const TensorPtr tensor = compare::tensor_of(std::move(*own)), expected = compare::tensor_of(std::move(*theirs));
  if (!comparable(*tensor, *expected)) return std::nullopt;
  const auto error_of = [&](const Tensor& values) {
    double error = 0;
    for (std::size_t k : values.layout().distinct) {
      const Moments sums = compare::moments(values.copy(k), expected->copy() * evidence.backward.factor);
      error = compare::larger(error, sums.distance() / sums.baseline());
    }
    return error;
  };
  const double limit = evidence.noise.assumed().limit + evidence.noise.drift(), error = error_of(*tensor);
  if (error <= limit) return Seen{Seen::As::right};
  for (const AxisNames& axes : subsets_of(candidate.axes(Role::tensor))) {
    // Equal replicas are no terms, even where they are too small by the number of ranks.
    if (std::ranges::any_of(axes, [&](const std::string& axis) { return tensor->spread_along(axis) == 0; })) continue;
    const double left = error_of(*tensor->summed_over(axes));
    if (left <= limit && left < margin::kExplained * error) return Seen{Seen::As::terms, own_key, axes, left};
  }
  return Seen{};
}

bool lies_in(const std::string& module, const std::string& key) {
  return capture::name_in(key).starts_with(module + ".");
}

}  // namespace

Answer missing_sync(const Question& asked) {
  const Step& step = asked.evidence.candidate();
  std::map<AxisNames, std::vector<std::pair<const Comparison*, Repair>>> by_axes;
  for (const Comparison* tensor : asked.suspects) {
    if (!(tensor->spread > 0)) continue;
    if (const auto repair = find_repair(*tensor, step)) by_axes[repair->axes].emplace_back(tensor, *repair);
  }
  if (by_axes.empty()) return std::nullopt;
  // The axis that most tensors lack is the finding's; a tensor that lacks others too belongs to it.
  std::map<std::string, std::size_t> votes;
  for (const auto& [axes, repaired] : by_axes) {
    for (const std::string& axis : axes) votes[axis] += repaired.size();
  }
  const std::string axis = std::ranges::max(step.axes(), {}, [&](const std::string& name) { return votes[name]; });
  std::erase_if(by_axes, [&](const auto& item) { return std::ranges::count(item.first, axis) == 0; });

  Finding finding{.cause = Cause::missing_sync, .axis = axis};
  std::set<const Comparison*> explained;
  for (const auto& [axes, repaired] : by_axes) {
    for (const auto& [tensor, repair] : repaired) explained.insert(tensor);
  }
  for (const Comparison* tensor : asked.suspects) {
    if (explained.contains(tensor)) finding.tensors.push_back(tensor->key);
  }
  const auto& [example, repair] =
      std::ranges::max_element(by_axes, {}, [](const auto& item) { return item.second.size(); })->second[0];
  const bool gradient = example->kind() == Kind::grad;
  if (!gradient) finding.module = capture::name_in(example->key);
  finding.message =
      fmt::format("{} never {} over {}", with_verb(explained.size(), gradient ? "gradient" : "tensor", "was", "were"),
                  repair.divisor == 1 ? "summed" : "averaged", name_axes(repair.axes));
  finding.notes.push_back(fmt::format("the {} replicas differ; their {} matches the reference ({})",
                                      step.mesh().size(repair.axes), repair.divisor == 1 ? "sum" : "mean",
                                      against_bound(example->relative(repair.distance), example->bound())));
  finding.evidence = {{"error", example->error()},
                      {"error_when_reduced", example->relative(repair.distance)},
                      {"bound", example->bound()}};
  finding.help = sync_help(step.mesh().axes[*step.mesh().find(axis)], gradient);
  return finding;
}

// The gradient of a module's input is left as the ranks' terms, and the backward pass goes on without their sum.
// Inside a region the terms are apart on purpose, until an input further out has their sum. So the fault is a run of
// such inputs that ends otherwise, and it lies in the outermost module around the first.
Answer unsummed_input(const Question& asked) {
  const Evidence& evidence = asked.evidence;
  if (asked.suspects.empty() || evidence.candidate().axes(Role::tensor).empty() || evidence.overflowed())
    return std::nullopt;
  std::optional<Seen> culprit;
  for (const std::string& key : evidence.reference().keys(Kind::input_grad)) {
    const auto seen = look_at(evidence, key);
    if (!seen) continue;
    if (seen->as == Seen::As::wrong) break;
    if (seen->as == Seen::As::right) {
      culprit.reset();
    } else if (!culprit || lies_in(capture::name_in(key), culprit->key)) {
      culprit = seen;
    }
  }
  if (!culprit) return std::nullopt;
  const std::string module = capture::name_in(culprit->key);
  if (std::ranges::all_of(asked.suspects, [&](const Comparison* one) { return lies_in(module, one->key); }))
    return std::nullopt;
  return Finding{
      .cause = Cause::missing_sync,
      .tensors = {culprit->key},
      .axis = culprit->axes[0],
      .module = module,
      .message =
          fmt::format("the gradient of the input of {} was never summed over {}", module, name_axes(culprit->axes)),
      .notes = {fmt::format(
          "the ranks' terms add up to the reference's (error {}), and no earlier module gets that sum",
          scientific(culprit->error))},
      .help = "where a replicated input meets sharded weights, its gradient needs an all-reduce (sum) over " +
              culprit->axes[0],
      .evidence = {{"error_when_reduced", culprit->error}}};
}

}  // namespace gradparity::diagnose::rules
