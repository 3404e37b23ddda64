// One rank's collectives over tensors. They go to the ledger with the phase and microbatch that the step is in.
#pragma once

#include "harness/comm/communicator.h"
#include "reference/tensor.h"

namespace gradparity::parallel {

using comm::Reduce;
using reference::Tensor;

// The engine's axes. A layout has those that it names.
inline const AxisNames kDdp{"ddp"}, kFsdp{"fsdp"}, kTp{"tp"}, kData{"ddp", "fsdp"}, kWorld{"ddp", "fsdp", "tp"};

class Collectives {
 public:
  explicit Collectives(comm::Communicator& communicator) : communicator_(communicator) {}

  std::string phase = "forward";
  int microbatch = 0;

  int rank() const { return communicator_.rank(); }
  const Mesh& mesh() const { return communicator_.mesh(); }
  int size(const AxisNames& axes) const { return mesh().size(axes); }
  int index(const AxisNames& axes) const;  // within the group

  // In place, on a contiguous tensor.
  void all_reduce(const Tensor& values, const AxisNames& axes, Reduce how = Reduce::sum,
                  const std::vector<std::string>& keys = {});

  Tensor all_gather(const Tensor& part, const AxisNames& axes,
                    const std::vector<std::string>& keys = {});  // [ranks, ...]
  Tensor reduce_scatter(const Tensor& parts, const AxisNames& axes,
                        const std::vector<std::string>& keys = {});  // of [ranks, ...]

 private:
  comm::Call call(const AxisNames& axes, const std::vector<std::string>& keys) const;
  Tensor staged(const Tensor& tensor) const;

  comm::Communicator& communicator_;
};

}  // namespace gradparity::parallel
