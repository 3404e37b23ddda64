// The gradients of several shards in one flat tensor, which sums them over microbatches and goes to collectives whole.
#pragma once

#include "harness/parallel/seams.h"

namespace gradparity::parallel {

class GradientBuffer {
 public:
  // A stretch of the buffer that has the same place on all ranks of a data axis, whatever each holds there.
  struct Slice {
    Range range;
    std::vector<Shard*> shards;
  };

  // `starts` has where each shard's elements lie, in the order of the slices' shards.
  GradientBuffer(const Workspace& workspace, std::vector<Slice> slices, Shape starts, AxisNames replicas);

  const Tensor& flat() const { return flat_; }
  const std::vector<Slice>& slices() const { return slices_; }
  const std::vector<Shard*>& shards() const { return shards_; }
  Tensor of(std::size_t shard) const { return flat_.narrow(0, starts_[shard], shards_[shard]->held.size()); }

  // The trace's keys for these shards.
  static Strings keys_of(const std::vector<Shard*>& shards);

  void clear();
  void reduce_replicas();
  void reduce_partials();  // over tp
  void reduce_ties();      // between the two stages that hold a tied weight

  // Gives each used shard its gradient, in the master dtype and times `unscale`.
  void publish(double unscale);

 private:
  Route route_of(const Shard& shard, Route::Over over, const AxisNames& axes) const;
  void reduce(Range range, const Route& route, const std::vector<Shard*>& shards);

  const Workspace& workspace_;
  std::vector<Slice> slices_;
  std::vector<Shard*> shards_;
  Shape starts_;
  AxisNames replicas_;
  Tensor flat_;
};

}  // namespace gradparity::parallel
