// What a back end gives the front class, and what the back ends share.
#pragma once

#include <cstddef>
#include <cstring>
#include <optional>
#include <span>
#include <stdexcept>
#include <vector>

#include "harness/comm/communicator.h"

namespace gradparity::comm {

GRADPARITY_ENUM(Op, all_reduce, reduce_scatter, all_gather, barrier);

// The elements that a rank sends to and receives from each of its group, in an all_to_all.
struct Counts {
  std::vector<std::size_t> sent, received;
};

// A collective as one rank asks for it. A group must agree on all but the call's phase, microbatch and keys.
struct Request {
  Collective call;
  std::optional<Counts> counts;  // where given, these must agree pair by pair, and the call's elements may differ
};

// A checked collective with its buffers.
struct Operation {
  Op op = Op::barrier;
  Buffer input, output;  // the same for all_reduce
  Reduce how = Reduce::sum;
  std::vector<int> group;
  int index = 0;  // this rank's, within the group
  void* stream = nullptr;
};

// What goes to, or comes from, one member of a group.
struct Part {
  int member = 0;  // its index within the group
  Buffer values;
};

// Checked sends and receives within a group, which move together. An all_to_all has one of each for every
// member, in the group's order and end to end in memory.
struct Exchange {
  std::vector<Part> sends, receives;
  std::vector<int> group;
  int index = 0;  // this rank's, within the group
  void* stream = nullptr;
};

// One end of a transfer: a checked send or receive, with its peer.
struct Half {
  Collective call;
  Buffer values;
};

inline std::size_t bytes_of(const Buffer& buffer) { return buffer.count * size_of(buffer.dtype); }
inline std::byte* at(const Buffer& buffer, std::size_t byte) { return static_cast<std::byte*>(buffer.data) + byte; }

// memcpy that allows no bytes, and copying onto itself.
inline void copy_bytes(void* to, const void* from, std::size_t bytes) {
  if (bytes != 0 && to != from) std::memcpy(to, from, bytes);
}

// Unwinds a rank whose run has failed elsewhere.
class Aborted : public std::runtime_error {
 public:
  Aborted() : std::runtime_error("the run was stopped by a failure on another rank") {}
};

class Transport {
 public:
  virtual ~Transport() = default;

  // Waits until the group agrees on `request`, then moves the data. Throws Aborted if it never will.
  virtual void perform(const Request& request, const Operation& operation) = 0;

  virtual bool takes_device_memory() const { return false; }

  // Stands in for a collective over one rank.
  virtual void copy(const Buffer& from, const Buffer& to, void* /*stream*/) {
    copy_bytes(to.data, from.data, bytes_of(from));
  }

  // As `perform`, for an all_to_all.
  virtual void exchange(const Request& request, const Exchange& exchange) = 0;

  // Takes a send, a receive, or a send and then a receive. Moves each as soon as its peer has posted the other end, and
  // returns when all have moved. Throws Aborted if one never will.
  virtual void transfer(int rank, std::span<const Half> halves, void* stream) = 0;
};

// Reduces the inputs, each shaped like `output`, from first to last, rounding to the dtype at every step as a ring on
// the wire does. `output` may be one of them. A NaN wins max and min; integers wrap, and their mean is truncated.
void reduce(std::span<const std::byte* const> inputs, const Buffer& output, Reduce how);

// Turns sums over so many ranks into their means, as `reduce` does.
void average(const Buffer& sums, std::size_t ranks);

}  // namespace gradparity::comm
