// The collectives of tensor and sequence parallelism, each with its mirror image in the backward pass.
#pragma once

#include "harness/parallel/autograd.h"
#include "harness/parallel/seams.h"

namespace gradparity::parallel {

class TensorParallel {
 public:
  TensorParallel(const Workspace& workspace, bool sequence_parallel) : workspace_(workspace), sp_(sequence_parallel) {}

  // This rank's part of `total` things, and of the positions that its cp rank has, which without SP is all of them.
  Range part_of(Index total) const;
  Range positions() const;

  // Into a region. Forward: nothing, or with SP an all-gather of the positions. Backward: a sum.
  Tensor enter(const std::string& module, const Tensor& x) const;

  // Out of one. Forward: an all-reduce, or with SP a reduce-scatter. Backward: nothing, or an all-gather.
  Tensor leave(const std::string& module, const Tensor& partial) const;

  // Out of one, for what every rank has computed whole. Backward: an equal share, as the region's gradients are summed.
  Tensor leave_whole(const Tensor& x) const;

  // Looks up whole sequences in this rank's tokens of `vocab`, and leaves the region.
  Tensor look_up(const std::string& module, const Tensor& weight, Index vocab, const Tensor& ids) const;

  // The summed cross-entropy, from logits [terms, this rank's tokens]. No rank sees another's logits.
  Tensor cross_entropy(const Tensor& logits, Index vocab, const Tensor& labels) const;

 private:
  Index sequence() const { return workspace_.scenario.data.sequence / workspace_.collectives.size(kCp); }
  bool sums(const std::string& module, TpSum which) const;
  Tensor all_reduce(const Tensor& x, bool really) const;
  Tensor gather_positions(const Tensor& x) const;                // [rows, sequence / tp, ...] -> [rows, sequence, ...]
  Tensor scatter_positions(const Tensor& x, bool summed) const;  // and back

  const Workspace& workspace_;
  bool sp_;
};

}  // namespace gradparity::parallel
