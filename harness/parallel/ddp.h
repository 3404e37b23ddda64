// Weights that are whole on every data rank. Hooks add their gradients to buckets, and reduce each bucket as soon as
// it is full, while the backward pass goes on.
#pragma once

#include <deque>

#include "harness/parallel/gradient_buffer.h"

namespace gradparity::parallel {

class Ddp {
 public:
  // The shards have the same replicas. Without `overlap`, the buckets wait for the end of the backward pass.
  Ddp(const Workspace& workspace, const std::vector<Shard*>& shards, bool overlap);

  std::deque<GradientBuffer>& buffers() { return buckets_; }

  // Makes the compute-dtype copies of the weights, with their hooks; and lets go of them.
  void begin_step();
  void end_step();

  // Around each microbatch. Nothing is reduced unless `sync`.
  void begin_pass(bool sync);
  void end_pass();

 private:
  void arrive(std::size_t bucket, std::size_t position, const Tensor& grad);
  void reduce_full_buckets();

  const Workspace& workspace_;
  std::vector<Shard*> shards_;
  bool overlap_, sync_ = false;
  std::deque<GradientBuffer> buckets_;
  std::vector<std::size_t> awaited_;  // by bucket: gradients still to come
  std::size_t next_ = 0;              // all ranks reduce the buckets in one order
  Shard* latest_ = nullptr;           // to get a gradient in this pass
};

}  // namespace gradparity::parallel
