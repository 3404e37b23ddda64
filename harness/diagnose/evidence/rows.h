// Matching the rows that the ranks saw to the reference's, by content.
#pragma once

#include <optional>

#include "harness/capture/view.h"
#include "harness/diagnose/evidence/comparison.h"

namespace gradparity::diagnose::evidence {

struct RowMatch {
  enum class State : std::uint8_t { unknown, matched, different };
  State state = State::unknown;
  std::string reason;  // why it is unknown

  // Rows are counted data rank by data rank. For each of the run's, the reference's; empty if they don't match.
  std::vector<Index> order;
  std::vector<Index> counts;  // of each data rank

  Strings keys;  // the inputs that were matched together; if they differ, those that do
  Index expected = 0, seen = 0;
  Index missing = 0, repeated = 0, foreign = 0;
  std::optional<std::string> axis;  // along which ranks have the same rows, or ranks that share rows have others
  bool replicas_differ = false;
};

// Of each run against the reference's.
struct RowMatches {
  RowMatch candidate, truth, repeat;
};

RowMatch match_rows(const Step& reference, const Step& run, const Overrides& overrides);

// An activation with the data ranks' rows joined: in the reference's order if `match` has one, else rank by rank.
// Nothing if the ranks' parts don't fit together, or if it has no rows and yet varies with them, as their mean does.
std::optional<capture::TensorView> view_rows(const Step& step, const std::string& key, const RowMatch& match);

}  // namespace gradparity::diagnose::evidence
