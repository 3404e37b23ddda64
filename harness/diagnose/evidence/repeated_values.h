// Stretches of one rank's shards that recur, bit for bit, in other ranks' shards. An all-reduce leaves such repeats,
// but flat shards hold them in other parameters and at other offsets, so they are searched for.
#pragma once

#include "harness/diagnose/evidence/comparison.h"

namespace gradparity::diagnose::evidence {

// Where a stretch lies, and what the baseline has there.
struct Occurrence {
  const Comparison* tensor = nullptr;
  std::vector<double> expected;
  bool other_shard = false;  // than the stretch's own
};

struct RepeatedValues {
  int rank = 0;
  std::vector<double> values;
  Occurrence own;
  std::map<int, Occurrence> others;  // by rank
};

// Takes a few stretches from each of the suspects' shards on one rank, and looks for them in all the gradients.
std::vector<RepeatedValues> find_repeated_values(const Selection& suspects, const Comparisons& gradients, int ranks);

}  // namespace gradparity::diagnose::evidence
