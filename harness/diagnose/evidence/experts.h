// Which parameters are experts'.
#pragma once

#include "harness/capture/step.h"

namespace gradparity::diagnose::evidence {

// Whether the ranks of the mesh's axis with this index compute different elements of the key's gradient.
bool is_dealt_out(const capture::Step& step, const std::string& key, std::size_t axis);

}  // namespace gradparity::diagnose::evidence
