// The gradient of a module's input is left as the ranks' terms, and the backward pass goes on without their sum.

#include <algorithm>

#include "harness/compare/viewed_tensor.h"
#include "harness/diagnose/rules/rule.h"

namespace gradparity::diagnose::rules {
namespace {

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
      .help = "where a replicated input meets weights that are cut, its gradient needs an all-reduce (sum) over " +
              culprit->axes[0],
      .evidence = {{"error_when_reduced", culprit->error}}};
}

}  // namespace gradparity::diagnose::rules
