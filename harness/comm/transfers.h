// How sends pair up with receives, and what is wrong where they do not.
#pragma once

#include <optional>
#include <vector>

#include "harness/comm/world.h"

namespace gradparity::comm {

// The sends and receives that a rank has posted, and that have not moved yet: at most one of each.
using OpenHalves = std::vector<Collective>;

// Among the halves of the peer of `half`, which `rank` has posted, the one that is its other end; or their end().
OpenHalves::const_iterator other_end(int rank, const Collective& half, const OpenHalves& peers);

// Whether the two ends of a transfer agree on what moves.
bool fit(const Collective& a, const Collective& b);

// Looks for a mismatch that transfers alone prove: ends that disagree, a peer that has finished, or a cycle of waits.
// Both lists are by rank, and no two of the halves can move.
std::optional<Failure> blame_transfers(const std::vector<OpenHalves>& open, const std::vector<bool>& finished);

}  // namespace gradparity::comm
