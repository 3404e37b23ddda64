// How a parameter lies over one axis: cut into shards, or assigned to a rank as an expert is.
#pragma once

#include "harness/capture/step.h"

namespace gradparity::diagnose::evidence {

// Whether some rank stores other blocks of the key than the first rank along this axis does, where both list it.
bool is_cut(const capture::Step& step, const std::string& key, const std::string& axis);

// Whether the ranks of the mesh's axis with this index compute different elements of the key's gradient.
bool is_split_by_expert(const capture::Step& step, const std::string& key, std::size_t axis);

}  // namespace gradparity::diagnose::evidence
