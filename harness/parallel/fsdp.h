// Fully sharded data parallelism. A unit's weights are gathered before each use and freed after it; its gradients are
// reduce-scattered as soon as the backward pass leaves it and, under hybrid sharding, all-reduced over the replicas.
#pragma once

#include <deque>
#include <map>

#include "harness/parallel/autograd.h"
#include "harness/parallel/gradient_buffer.h"

namespace gradparity::parallel {

// The parameters of a unit that share their dtypes and axes, and are all trained or all frozen: one collective carries
// them.
class FlatGroup {
 public:
  FlatGroup(const Workspace& workspace, std::vector<Shard*> shards);

  GradientBuffer* gradients() { return gradients_ ? &*gradients_ : nullptr; }
  void gather();
  void free();
  void reduce(bool sync);
  void drop_gradients();

 private:
  const AxisNames& axes() const { return shards_[0]->placement.shard_axes; }

  // A parameter's place in what all ranks send or receive, [ranks, length], padding included.
  Tensor slot(const Tensor& all, std::size_t i) const;

  const Workspace& workspace_;
  std::vector<Shard*> shards_;
  bool flat_;
  std::vector<Range> slots_;  // per parameter: columns of each rank's row; flat: a range of all rows joined
  Tensor weights_;            // [length]: the shards' weights are views of it
  std::optional<GradientBuffer> gradients_;
};

class Fsdp {
 public:
  Fsdp(const Workspace& workspace, const std::vector<Shard*>& shards);

  std::vector<GradientBuffer*> buffers();

  // Around each microbatch. The root unit is in use throughout. Replicas are reduced only if `sync`.
  void begin_pass(bool sync);
  void end_pass();

  // Runs a module, with its weights gathered if it is a unit.
  Tensors run(const std::string& module, const Tensors& inputs, const Body& body);

 private:
  struct Unit {
    std::deque<FlatGroup> groups;
    bool gathered = false;
    bool reduced = true;  // in this pass

    void gather();
    void free();
    void reduce(bool sync);
  };

  const Workspace& workspace_;
  std::map<std::string, Unit> units_;
  bool sync_ = false;
};

}  // namespace gradparity::parallel
