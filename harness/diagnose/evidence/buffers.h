// What a step did to the buffers.
#pragma once

#include "harness/diagnose/evidence/comparison.h"

namespace gradparity::diagnose::evidence {

struct Evidence;

// Each updated_buffer/ that both runs have. A moving average changes little in a step, so the bound is on its change.
Comparisons compare_updated_buffers(const Evidence& so_far);

}  // namespace gradparity::diagnose::evidence
