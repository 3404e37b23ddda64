// The order of every rank's calls, from which the odd rank of a mismatch is found.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "harness/comm/transport.h"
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

// A rank that skips a call may pair its next calls with the wrong ones, and block ranks in other groups, before
// anything shows. So the calls are replayed in lockstep. Whole groups may rightly make calls that others do not, as
// when their shards are empty. The first call that some of a group made and the rest did not shows the odd ranks.
// Sends and receives are replayed as they pair up, whatever their phase and microbatch.
class History {
 public:
  explicit History(Mesh mesh);

  void called(int rank, const Request& request);
  void posted(int rank, const std::vector<Collective>& halves);
  void finished(int rank);

  // Names the odd ranks, and says what they did. Where two sides are even, it names both.
  Failure blame() const;

 private:
  static constexpr int kEnd = -1, kTransfer = -2;
  struct Entry {
    int kind = kEnd;     // index in kinds_
    Index elements = 0;  // for kTransfer, an index in transfers_
    auto operator<=>(const Entry&) const = default;
  };
  class Replay;

  Mesh mesh_;
  std::vector<Request> kinds_;  // calls without their size, which may rightly differ between groups
  std::map<std::string, int> kind_by_name_;
  std::vector<std::vector<Entry>> entries_;  // by rank
  std::vector<std::vector<Collective>> transfers_;
  std::vector<std::optional<Counts>> counts_;  // by rank: of its last call, as all before that were agreed
};

}  // namespace gradparity::comm
