// A tensor is stored in a narrower dtype than intended.

#include "harness/compare/viewed_tensor.h"
#include "harness/diagnose/rules/cast/detectors.h"

namespace gradparity::diagnose::rules::cast {
namespace {

// A dtype that differs only in how the two writers store the same values.
bool harmless(const Comparison& tensor, DType stored) {
  if (tensor.kind() == Kind::buffer) return tensor.distance == 0;
  if (!capture::has_rows(capture::kind(tensor.key))) return false;
  const std::vector<double> expected = compare::sample(tensor.reference, true).values;
  return compare::count_exact(expected, stored) == std::ssize(expected);
}

}  // namespace

Answer in_storage(const Question& asked) {
  const Step& candidate = asked.evidence.candidate();
  const IntendedDtype intended(asked.evidence);
  Selection narrow;
  for (const Comparison* each : asked.tensors) {
    const Comparison& tensor = *each;
    if (!candidate.has(tensor.key) || tensor.overridden || tensor.kind() == Kind::state) continue;
    const DType stored = candidate.dtype(tensor.key);
    const DType wanted = intended(tensor.key);
    // No writer stores bf16 as fp16, though most values would fit. So that is a cast, unless the run computes in fp16.
    const bool is_cast = narrower(stored, wanted) ? !harmless(tensor, stored)
                                                  : loses(stored, wanted) && !intended.computes_in(stored, tensor.key);
    if (is_cast) narrow.push_back(each);
  }
  if (narrow.empty()) return std::nullopt;
  const Comparison& first = *narrow[0];
  const Strings keys = keys_of(narrow);
  return finding_for(keys,
                     fmt::format("values are kept in {} where {} is intended", name_of(candidate.dtype(keys[0])),
                                 name_of(intended(keys[0]))),
                     fmt::format("{} is stored so, with an error of {}", first.key, scientific(first.error())));
}

// An input was cast to a type that is too coarse for the size of its values, such as timesteps in bf16.
// Inputs are cast on purpose too, and what that does to values near 1 is within every bound. So the cast is blamed only
// where it moves a value by more than the relative error of the first output that differs.
Answer in_inputs(const Question& asked) {
  const Evidence& evidence = asked.evidence;
  const Step &reference = evidence.reference(), &candidate = evidence.candidate();
  if (asked.stage != Stage::forward || asked.suspects.empty()) return std::nullopt;
  const Comparison& first = *asked.suspects[0];
  const RowMatch& rows = evidence.rows.candidate;
  for (const std::string& key : rows.state == RowMatch::State::matched ? rows.keys : Strings{}) {
    if (!is_float(candidate.dtype(key)) || !narrower(candidate.dtype(key), reference.dtype(key))) continue;
    auto own = view_rows(candidate, key, rows), theirs = view_rows(reference, key, {.state = rows.state});
    if (!own || !theirs) continue;
    const TensorPtr cast = compare::tensor_of(std::move(*own)), wide = compare::tensor_of(std::move(*theirs));
    const double moved = comparable(*cast, *wide) ? compare::moments(cast->copy(), wide->copy()).peak_d : 0;
    if (!(moved >= first.error())) continue;
    return Finding{.cause = Cause::cast_mismatch,
                   .tensors = {key},
                   .message = fmt::format("{} is cast to {}, which moves its values by up to {:.3g}", key,
                                          name_of(candidate.dtype(key)), moved),
                   .notes = {fmt::format("the first output that differs is {} ({})", first.key, against_bound(first))},
                   .help = fmt::format("keep this input in {}, as the reference does", name_of(reference.dtype(key)))};
  }
  return std::nullopt;
}

}  // namespace gradparity::diagnose::rules::cast
