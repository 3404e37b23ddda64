// Context parallelism. Each row is cut into 2 x cp chunks, and rank r has chunks r and 2 x cp - 1 - r: this zig-zag
// order gives every rank the same work under a causal mask. Only attention needs the other ranks' positions.
#pragma once

#include "harness/parallel/autograd.h"
#include "harness/parallel/seams.h"
#include "reference/attention.h"

namespace gradparity::parallel {

class ContextParallel {
 public:
  explicit ContextParallel(const Workspace& workspace);

  bool cuts() const { return ranks_ > 1; }

  // The places in the whole row of this rank's positions, on the CPU.
  Tensor places() const { return places_of(index_); }

  // Where a stretch of this rank's positions lies in the whole row.
  std::vector<Range> spans(Range own) const;

  // This rank's positions of x [rows, sequence, ...].
  Tensor cut(const Tensor& x) const { return cuts() ? x.index_select(1, places().to(x.device())) : x; }

  // All are split heads with this rank's positions. `kept`, if defined, is dropout's mask [rows, heads, own, sequence].
  Tensor attend(const reference::Attention& settings, const Tensor& q, const Tensor& k, const Tensor& v,
                const Tensor& kept) const;

 private:
  // Keys and values side by side, [rows, heads, positions, 2 x head_dim], and their places.
  struct Block {
    Tensor pairs, places;
  };

  Tensor places_of(int index) const;
  bool returns_gradients() const;
  Block gathered(const Tensor& pairs) const;    // forward: an all-gather; backward: a reduce-scatter
  Tensor passed_on(const Tensor& pairs) const;  // forward: to the next rank; backward: to the one before
  Tensor shifted(const Tensor& x, int by) const;
  Tensor scores(const reference::Attention& settings, const Tensor& q, const Block& block) const;

  const Workspace& workspace_;
  int ranks_, index_;
};

}  // namespace gradparity::parallel
