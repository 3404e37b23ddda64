#include "harness/diagnose/evidence/buffers.h"

#include "harness/diagnose/evidence/evidence.h"

namespace gradparity::diagnose::evidence {

Comparisons compare_updated_buffers(const Evidence& so_far) {
  const Step &reference = so_far.reference(), &candidate = so_far.candidate();
  Comparisons buffers;
  for (const std::string& key : reference.keys(Kind::updated_buffer)) {
    const std::string before_key = sibling(Kind::buffer, key);
    if (so_far.overrides.ignores(key) || so_far.overrides.ignores(before_key)) continue;
    // The reference went on from one rank's count, so the ranks' sum is no longer its own.
    if (so_far.sides.copy_weights() && so_far.history.counters.contains(key)) continue;
    auto pair = pair_up(reference, candidate, key);
    if (!pair || !pair->tensor->layout().complete) continue;
    // One whole number that all ranks share counts passes or steps, of which two runs may make different numbers.
    const bool is_shared = pair->tensor->layout().distinct.size() == 1;
    if (is_shared && !is_float(reference.dtype(key)) && pair->tensor->size() == 1) continue;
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

}  // namespace gradparity::diagnose::evidence
