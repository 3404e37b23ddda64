// One line of a rank's trace, as the capture format spells it.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "harness/core/box.h"
#include "harness/core/dtype.h"
#include "harness/core/mesh.h"

namespace gradparity::inline core {

struct Collective {
  std::string op;      // all_reduce, reduce_scatter, all_gather, broadcast, all_to_all, barrier, send, receive or other
  std::string reduce;  // sum, avg, max or min; empty where nothing is reduced
  std::optional<DType> dtype;
  AxisNames axes;
  std::optional<Index> elements;  // of the local input
  std::string phase;              // before, forward, loss, backward, sync, clip or update
  std::optional<int> microbatch;
  std::vector<std::string> keys;  // the capture keys that it carried, where known
  std::optional<int> peer;        // of a send or a receive: the rank at the other end
  std::string at;                 // the user's file and line, as "train.py:88"; empty if not known
  std::optional<int> group;       // how many ranks took part, where they make up no whole axes

  bool operator==(const Collective&) const = default;
};

// Whether it is one end of a transfer between two ranks, and no collective of a group.
inline bool is_transfer(const Collective& call) { return call.op == "send" || call.op == "receive"; }

// "all_reduce(sum) of 64 fp32 over tp, in backward", or "send of 64 fp32 to rank 2 over pp, in forward"
std::string describe(const Collective& call);

}  // namespace gradparity::inline core
