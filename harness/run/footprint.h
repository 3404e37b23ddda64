// How much memory a scenario will take, known before any of it is allocated.
#pragma once

#include "harness/parallel/rank.h"

namespace gradparity::run {

Index parameter_count(const reference::Blueprint& blueprint);

// The ways in which a run can do with less.
struct MemoryMode {
  bool sketch = false;
  DType truth = DType::fp64;
};

// Estimates, in bytes.
struct Footprint {
  double weights = 0, activations = 0;  // the two parts of the peak of memory, each with what follows its size
  double disk = 0;                      // for steps that wait

  double memory() const { return weights + activations; }
};

// Of the leader's node: the truth, the reference, the ranks there, and what is kept of them all. That node has this
// many `processes`, or with 0 every rank as a thread. `saved` says that the captures are written to folders.
Footprint footprint_of(const parallel::Job& job, const MemoryMode& mode, int processes, bool saved = false);

}  // namespace gradparity::run
