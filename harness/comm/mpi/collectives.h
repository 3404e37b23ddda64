// Collectives on host memory, built from point-to-point messages.
#pragma once

#include <vector>

#include "harness/comm/mpi/link.h"
#include "harness/comm/transport.h"

namespace gradparity::comm::mpi {

// MPI's own reductions promise no order; these match the threads bit for bit.
class HostCollectives {
 public:
  // All working memory is taken here, since a rank that threw in mid-collective would strand its group.
  HostCollectives(Link& link, std::size_t chunk_bytes);

  // The whole group calls it, having agreed on the operation.
  void perform(const Operation& operation);
  void perform(const Exchange& exchange);

 private:
  // Sends `send(m)` to each other member m of the group, and receives `receive(m)` from it.
  template <class Send, class Receive>
  void exchange(const Operation& operation, Send send, Receive receive);

  // Reduces every member's `part(index)` into `result`. No part is longer than a slot.
  template <class Part>
  void reduce_parts(const Operation& operation, Part part, std::byte* result);

  void all_reduce(const Operation& operation);
  std::size_t slot_bytes(const Operation& operation) const;

  Link& link_;
  std::size_t chunk_;
  std::vector<std::byte> slots_;  // one for each member
  std::vector<Transfer> sends_, receives_;
  std::vector<const std::byte*> inputs_;
};

}  // namespace gradparity::comm::mpi
