// The global norm and the optimizers, on shards. They share no code with the reference's.
#pragma once

#include <deque>
#include <map>

#include "harness/parallel/seams.h"

namespace gradparity::parallel {

// The L2 norm of all gradients, each element counted once.
double global_norm(const Workspace& workspace, const std::deque<Shard>& shards);

class ShardedOptimizer {
 public:
  explicit ShardedOptimizer(const Workspace& workspace) : workspace_(workspace) {}

  // Moves the shard's weight in place. Every rank calls it for the same parameters, even if its shard is empty.
  void update(Shard& shard);

  // The state that this rank keeps, and what AdamW would keep for the same shards.
  Index bytes() const;
  Index adamw_bytes() const;

 private:
  struct State {
    Tensor first, second;
    int steps = 0;
  };

  // Updates Adam-mini's second moments, of the blocks that the shard touches, and gives each element its block's.
  Tensor block_moments(const Shard& shard, const UpdatePlan& plan, State& state) const;

  const Workspace& workspace_;
  std::map<std::string, State> states_;
};

}  // namespace gradparity::parallel
