// Stretches of one rank's shards that recur, bit for bit, in other ranks' shards. An all-reduce leaves such twins, but
// flat shards hold them in other parameters and at other offsets, so they are searched for.
#pragma once

#include "harness/diagnose/evidence/comparison.h"

namespace gradparity::diagnose::evidence {

// Where a stretch lies, and what the baseline has there.
struct Spot {
  const Comparison* tensor = nullptr;
  std::vector<double> expected;
  bool other_shard = false;  // than the stretch's own
};

struct Twins {
  int rank = 0;
  std::vector<double> values;
  Spot own;
  std::map<int, Spot> others;  // by rank
};

// Takes a few stretches from each of the suspects' shards on one rank, and looks for them in all the gradients.
std::vector<Twins> find_twins(const Selection& suspects, const Comparisons& gradients, int ranks);

}  // namespace gradparity::diagnose::evidence
