// A tensor is stored in a narrower dtype than meant.

#include <algorithm>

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
  const Evidence& evidence = asked.evidence;
  const Step& candidate = evidence.candidate();
  const Meant meant(evidence);
  Selection narrow;
  for (const Comparison* each : asked.tensors) {
    const Comparison& tensor = *each;
    if (!candidate.has(tensor.key) || tensor.overridden || tensor.kind() == Kind::state) continue;
    const DType stored = candidate.dtype(tensor.key);
    if (loses(stored, meant(tensor.key)) && !harmless(tensor, stored)) narrow.push_back(each);
  }
  if (narrow.empty()) return std::nullopt;
  const Comparison& first = *narrow[0];
  const Strings keys = keys_of(narrow);
  return finding_for(keys,
                     fmt::format("values are kept in {} where {} is meant", name_of(candidate.dtype(keys[0])),
                                 name_of(meant(keys[0]))),
                     fmt::format("{} is stored so, with an error of {}", first.key, scientific(first.error())));
}

}  // namespace gradparity::diagnose::rules::cast
