// The model's view of one rank: it routes the model's calls through FSDP, tensor parallelism and recomputation.
#pragma once

#include <set>

#include "harness/parallel/fsdp.h"
#include "harness/parallel/tensor_parallel.h"
#include "reference/context.h"

namespace gradparity::parallel {

class ShardedContext final : public reference::Context {
 public:
  ShardedContext(const Workspace& workspace, const reference::Blueprint& blueprint, const scenario::Layout& layout,
                 const std::deque<Shard>& shards, const reference::NamedTensors& buffers, Fsdp& fsdp);

  Range positions() const { return tp_.positions(); }

  Tensor param(const std::string& name) override;
  Tensor buffer(const std::string& name) override { return buffers_.at(name); }
  Tensor split_sequence(const Tensor& x) override;
  Tensor dropout(const std::string& site, const Tensor& x, double p, const reference::Cut& cut) override;

 private:
  Tensors run_module(const std::string& name, const Tensors& inputs, const Body& body) override;
  Tensor combine(const reference::Linear& linear, const Tensor& product) override;
  Tensor add_bias(const reference::Linear& linear, const Tensor& y) override;
  Tensor look_up(const std::string& name, const Tensor& ids) override;
  Tensor cross_entropy(const std::string& head, const std::string& weight, const Tensor& x,
                       const Tensor& labels) override;
  reference::Window window(const Tensor& x, const reference::Cut& cut) override;
  Tensor amax(reference::Operand operand, const Tensor& local) override;

  bool has_style(const std::string& module, reference::Style style) const;
  bool bias_before_sum(const reference::Linear& linear) const;

  const Workspace& workspace_;
  std::map<std::string, const Shard*> shards_;
  const reference::NamedTensors& buffers_;
  Fsdp& fsdp_;
  TensorParallel tp_;
  bool sp_;
  std::map<std::string, reference::Style> styles_;  // empty without tp
  std::map<std::string, bool> recomputed_;          // and whether the module trains anything
};

}  // namespace gradparity::parallel
