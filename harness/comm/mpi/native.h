// Collectives on host memory, by MPI's own non-blocking ones.
#pragma once

#include <mpi.h>
#include <vector>

#include "harness/comm/communicator.h"
#include "harness/comm/mpi/link.h"
#include "harness/comm/transport.h"

namespace gradparity::comm::mpi {

// MPI counts in ints, so a long buffer goes in rounds of at most a chunk. Where a buffer has a part for each member, a
// round takes a stretch of every part, and packs those end to end.
class NativeCollectives {
 public:
  // All working memory is taken here, since a rank that threw in mid-collective would strand its group.
  NativeCollectives(Link& link, std::size_t chunk_bytes);

  // The whole group calls these, having agreed on the call. The exchange is an uneven all_to_all.
  void perform(const Operation& operation);
  void perform(const Exchange& exchange);

 private:
  // A buffer with a part for each member, and one round's share of it.
  class Parts {
   public:
    Parts(std::size_t chunk, int processes);
    void split(const Buffer& whole, std::size_t members);  // evenly
    void split(const std::vector<Part>& parts);

    // Chooses at most `most` bytes of each part, from `start`. If that is all of them, nothing needs copying.
    void select(std::size_t start, std::size_t most);
    void pack();
    void unpack();

    std::size_t longest() const;
    std::byte* data() { return whole_ ? parts_[0].data() : packed_.data(); }
    std::byte* scratch() { return packed_.data(); }         // a chunk, for a call that uses none of the above
    const int* counts() const { return counts_.data(); }    // in bytes, by member
    const int* offsets() const { return offsets_.data(); }  // from `data`

   private:
    std::vector<std::span<std::byte>> parts_;
    std::vector<std::byte> packed_;
    std::vector<int> counts_, offsets_;
    std::size_t start_ = 0;
    bool whole_ = false;
  };

  // Starts a collective with `start(communicator, request)`, and waits for it.
  template <class Start>
  void call(const std::vector<int>& group, Start start);

  void all_reduce(const Operation& operation);
  void reduce_scatter(const Operation& operation);
  void all_gather(const Operation& operation);
  std::size_t stretch(std::size_t members) const;  // the bytes of each part in a round

  Link& link_;
  std::size_t chunk_;
  Parts in_, out_;
};

}  // namespace gradparity::comm::mpi
