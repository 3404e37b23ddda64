// The model's view of one rank: it routes the model's calls through each kind of parallelism, and recomputation.
#pragma once

#include "harness/parallel/autograd.h"
#include "harness/parallel/context_parallel.h"
#include "harness/parallel/fsdp.h"
#include "harness/parallel/pipeline.h"
#include "harness/parallel/seams.h"
#include "harness/parallel/tensor_parallel.h"
#include "reference/context.h"

namespace gradparity::parallel {

class ShardedContext final : public reference::Context {
 public:
  ShardedContext(const Workspace& workspace, const reference::Blueprint& blueprint, const scenario::Layout& layout,
                 const std::deque<Shard>& shards, const reference::NamedTensors& buffers, Fsdp& fsdp);

  Range positions() const { return tp_.positions(); }  // among those of this cp rank
  const ContextParallel& cp() const { return cp_; }
  Pipeline& stage() { return stage_; }

  Tensor param(const std::string& name) override;
  Tensor buffer(const std::string& name) override { return buffers_.at(name); }
  Tensor split_sequence(const Tensor& x) override;
  Tensor dropout(const std::string& site, const Tensor& x, double p, const reference::Cut& cut) override;
  Tensor pipeline(const reference::Chain& chain) override { return stage_.run(chain); }
  Tensor places(Index count) override;
  Tensor over_positions(const Tensor& sum) override;
  Tensor attention(const std::string& site, const reference::Attention& settings, const Tensor& q, const Tensor& k,
                   const Tensor& v) override;
  Tensor choose(const std::string& router, const Tensor& logits, Index top_k) override;
  Tensor gates(const std::string& mixture, const Tensor& weights, const Tensor& chosen) override;
  Tensor run_experts(const std::string& mixture, const Tensor& tokens, const Tensor& counts,
                     const reference::Expert& expert) override;
  Tensors leave_mixture(const std::string& mixture, const Tensor& y, const Tensor& tally) override;

 private:
  Tensors run_module(const std::string& name, const Tensors& inputs, const Body& body) override;
  Tensor combine(const reference::Linear& linear, const Tensor& product) override;
  Tensor add_bias(const reference::Linear& linear, const Tensor& y) override;
  Tensor look_up(const std::string& name, const Tensor& ids) override;
  Tensor cross_entropy(const std::string& head, const std::string& weight, const Tensor& x,
                       const Tensor& labels) override;
  reference::Window window(const Tensor& x, const reference::Cut& cut) override;
  Tensor amax(const reference::Linear& linear, reference::Operand operand, const Tensor& local) override;

  bool trains(const std::string& module) const;
  Tensor mask(const std::string& site, const Shape& shape, double p, const reference::Cut& cut);
  bool has_style(const std::string& module, reference::Style style) const;
  bool bias_before_sum(const reference::Linear& linear) const;

  const Workspace& workspace_;
  std::map<std::string, const Shard*> shards_;
  const reference::NamedTensors& buffers_;
  Fsdp& fsdp_;
  TensorParallel tp_;
  ContextParallel cp_;
  Pipeline stage_;
  bool sp_;
  std::map<std::string, reference::Style> styles_;  // empty without tp
  std::map<std::string, bool> recomputed_;          // and whether the module trains anything
};

// As Context::run_experts. `trains` says that some expert of the mixture, on whichever rank, needs a gradient.
Tensor dispatch_and_combine(Collectives& collectives, const Tensor& tokens, const Tensor& counts,
                            const reference::Expert& expert, bool trains);

}  // namespace gradparity::parallel
