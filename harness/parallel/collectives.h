// One rank's collectives over tensors. They go to the trace with the phase and microbatch that the step is in.
#pragma once

#include "harness/comm/communicator.h"
#include "reference/tensor.h"

namespace gradparity::parallel {

using comm::Reduce;
using reference::Tensor;

// The engine's axes. A layout has those that it names.
inline const AxisNames kDdp{"ddp"}, kFsdp{"fsdp"}, kTp{"tp"}, kPp{"pp"}, kCp{"cp"}, kEp{"outer_ep", "ep"};
inline const AxisNames kData{"ddp", "outer_ep", "fsdp", "ep"};
inline const AxisNames kTokens{"ddp", "outer_ep", "fsdp", "ep", "cp"};  // whose ranks have their own terms of the loss
inline const AxisNames kWorld{"pp", "ddp", "outer_ep", "fsdp", "ep", "cp", "tp"};

AxisNames without(AxisNames axes, const AxisNames& removed);

class Collectives {
 public:
  explicit Collectives(comm::Communicator& communicator) : communicator_(&communicator) {}

  // For a rank that goes on in a later World::run, in the same place of the same mesh.
  void reconnect(comm::Communicator& communicator) { communicator_ = &communicator; }

  std::string phase = "forward";
  int microbatch = 0;

  int rank() const { return communicator_->rank(); }
  const Mesh& mesh() const { return communicator_->mesh(); }
  int size(const AxisNames& axes) const { return mesh().size(axes); }
  int index(const AxisNames& axes) const;  // within the group

  // In place, on a contiguous tensor.
  void all_reduce(const Tensor& values, const AxisNames& axes, Reduce how = Reduce::sum,
                  const std::vector<std::string>& keys = {});

  Tensor all_gather(const Tensor& part, const AxisNames& axes,
                    const std::vector<std::string>& keys = {});  // [ranks, ...]
  Tensor reduce_scatter(const Tensor& parts, const AxisNames& axes,
                        const std::vector<std::string>& keys = {});  // of [ranks, ...]

  // Rank i of the group gets the next `sent[i]` rows, and gives `received[i]`.
  Tensor all_to_all(const Tensor& rows, const Shape& sent, const Shape& received, const AxisNames& axes);

  // Sends `outgoing` to the group's rank `to`, and at the same time fills `incoming`, which is contiguous, from `from`.
  // Either may be undefined.
  void transfer(const Tensor& outgoing, int to, const Tensor& incoming, int from, const AxisNames& axes,
                const std::vector<std::string>& keys = {});

 private:
  comm::Call call(const AxisNames& axes, const std::vector<std::string>& keys) const;
  Tensor staged(const Tensor& tensor) const;

  comm::Communicator* communicator_;
};

}  // namespace gradparity::parallel
