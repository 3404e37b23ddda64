#include "harness/diagnose/evidence/buffers.h"

#include "harness/diagnose/evidence/evidence.h"

namespace gradparity::diagnose::evidence {

Comparisons compare_updated_buffers(const Evidence& so_far) {
  const Step &reference = so_far.reference(), &candidate = so_far.candidate();
  Comparisons buffers;
  for (const std::string& key : reference.keys(Kind::updated_buffer)) {
    const std::string before_key = sibling(Kind::buffer, key);
    if (so_far.overrides.ignores(key) || so_far.overrides.ignores(before_key)) continue;
    auto pair = pair_up(reference, candidate, key);
    // One whole number counts passes or steps, of which two runs may make different numbers.
    if (!pair || !pair->tensor->layout().complete || (!is_float(reference.dtype(key)) && pair->tensor->size() == 1))
      continue;
    measure(*pair);
    const auto before = whole_values(&reference, before_key, pair->tensor->shape());
    const double change = before ? compare::moments(pair->reference, *before).distance() : pair->observed.size;
    const auto start = std::ranges::find(so_far.state, before_key, &Comparison::key);
    const double stored = std::max(unit_roundoff(reference.dtype(key)), unit_roundoff(candidate.dtype(key)));
    const double length = so_far.noise.statistic() * change + margin::kOneOperation * stored * pair->observed.size +
                          (start == so_far.state.end() ? 0 : margin::kCarried * start->distance);
    pair->peak = 0;
    allow(*pair, length, length, so_far.overrides);
    buffers.push_back(std::move(*pair));
  }
  return buffers;
}

}  // namespace gradparity::diagnose::evidence
