#include "harness/diagnose/evidence/parts.h"

namespace gradparity::diagnose::evidence {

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
