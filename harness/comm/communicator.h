// The front class that every collective passes: it checks that the ranks agree, and keeps the trace.
#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "harness/core/collective.h"
#include "harness/core/enums.h"

namespace gradparity::comm {

class Transport;
struct Half;
struct Operation;

// Contiguous elements in host or device memory.
struct Buffer {
  void* data = nullptr;
  std::size_t count = 0;
  DType dtype = DType::fp32;
};

GRADPARITY_ENUM(Reduce, sum, avg, max, min);

// Who takes part in a collective, and what the trace says of it.
struct Call {
  AxisNames axes;  // the group: ranks that differ on these axes alone, in ascending order
  std::string phase;
  std::optional<int> microbatch;
  std::vector<std::string> keys;
  void* stream = nullptr;  // for device memory: the stream that the work is ordered on
};

// One rank's handle, valid inside World::run. Over a group of one rank a collective copies, and is not in the trace.
//
// No data moves until the whole group has made the same call. A call throws if the run has failed: let that unwind the
// rank. Input and output may overlap only where the smaller is this rank's part of the larger. Reductions round to the
// dtype at each step, and give every rank the same bits. Threads add in rank order, as MPI does with `ordered_sums`.
class Communicator {
 public:
  Communicator(Mesh mesh, int rank, Transport& transport);

  const Mesh& mesh() const { return mesh_; }
  int rank() const { return rank_; }

  // Whether buffers are device memory. Otherwise the caller stages device tensors through the host.
  bool takes_device_memory() const;

  void all_reduce(Buffer values, Reduce how, const Call& call);
  void reduce_scatter(Buffer input, Buffer output, Reduce how, const Call& call);  // input: one output per rank
  void all_gather(Buffer input, Buffer output, const Call& call);                  // output: one input per rank
  void barrier(const Call& call);

  // `sent` and `received` count the elements to and from each rank of the group, in its order, and add up to
  // the buffers' sizes. A count may be zero. The buffers may not overlap.
  void all_to_all(Buffer input, std::span<const std::size_t> sent, Buffer output, std::span<const std::size_t> received,
                  const Call& call);

  // Transfers, in which only two ranks take part. `to` and `from` are indices within the group. A send blocks until it
  // is received, and the two ends must agree on the axes, the dtype and the size.
  void send(Buffer values, int to, const Call& call);
  void receive(Buffer values, int from, const Call& call);

  // Posts both halves at once, and returns when both are done. Each frees its peer without waiting for the other half.
  // The buffers may not overlap. A rank may name itself only as both `to` and `from`: that copies, and is not in the
  // trace.
  void send_receive(Buffer outgoing, int to, Buffer incoming, int from, const Call& call);

  // The calls since the last time. After a failure it ends with the pending call.
  std::vector<Collective> take_trace();

 private:
  Collective line_for(const char* op, const Call& call) const;
  Half half_for(const char* op, Buffer values, int peer, const Call& call) const;
  void perform(Operation operation, const Call& call);
  void transfer(std::span<const Half> halves, void* stream);

  Mesh mesh_;
  int rank_;
  Transport& transport_;
  std::vector<Collective> trace_;
};

}  // namespace gradparity::comm
