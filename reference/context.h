// The seam between a model and the engine that runs it. A model is written once, against this class.
//
// The base class has the arithmetic of one device. An engine supplies the weights, and overrides the virtual steps to
// gather, cut and reduce.
#pragma once

#include <functional>
#include <string>

#include "harness/scenario/scenario.h"
#include "reference/blueprint.h"
#include "reference/routing.h"
#include "reference/tensor.h"
#include "reference/watcher.h"

namespace gradparity::reference {

// A module's computation. Every tensor that needs a gradient enters as an argument or through Context::param. An engine
// may call it again during the backward pass, so it captures nothing by reference but the model and the context.
using Body = std::function<Tensors(const Tensors&)>;

// The dimension of a tensor that a rank may hold only part of.
struct Cut {
  int dim = 1;
  Index total = 0;  // its size on one device
};

// Where a local tensor lies in the one that spans all ranks and microbatches.
struct Window {
  Shape whole, offset;
};

// The three tensors of a float8 product.
enum class Operand : std::uint8_t { input, weight, gradient };

struct Attention;

// One expert's outputs for its tokens, [tokens, dim].
using Expert = std::function<Tensor(Index expert, const Tensor& tokens)>;

// A forward pass as a chain that may be cut between any two layers. What passes along it has the rows in dimension 0.
struct Chain {
  std::function<Tensors()> first;
  std::function<Tensors(Index layer, const Tensors&)> layer;  // one for each of the blueprint's blocks
  std::function<Tensor(const Tensors&)> last;                 // gives the loss
};

struct Microbatch {
  int step = 0, index = 0;
  Index first_row = 0;  // of those that this context sees, in the step's batch
};

class Context {
 public:
  // The blueprint and the scenario must outlive the context, and the context its backward passes.
  Context(const Blueprint& blueprint, const scenario::Scenario& scenario, scenario::Precision precision,
          at::Device device);
  virtual ~Context() = default;
  Context(const Context&) = delete;
  Context& operator=(const Context&) = delete;

  // For engines

  void begin(const Microbatch& microbatch) { microbatch_ = microbatch; }  // before each forward pass
  const Microbatch& microbatch() const { return microbatch_; }
  Watcher& watcher() { return watcher_; }
  Routing& routing() { return routing_; }
  const Blueprint& blueprint() const { return blueprint_; }
  const scenario::Precision& precision() const { return precision_; }
  at::Device device() const { return device_; }
  at::ScalarType compute_type(const std::string& name) const;  // of a module or parameter

  // For models. Under sequence parallelism, tensors outside regions hold this rank's positions only.

  // This rank's part of a parameter, in compute_type(name). Valid inside the parameter's module; a shared one anywhere.
  virtual Tensor param(const std::string& name) = 0;
  virtual Tensor buffer(const std::string& name) = 0;

  // Marks a module's boundary: calls `run_module`, casts the outputs as the policy says, and lets the watcher see both.
  Tensors module(const std::string& name, const Tensors& inputs, const Body& body);
  Tensor module(const std::string& name, const Tensor& input, const std::function<Tensor(const Tensor&)>& body);

  // Modules of their own. A layer norm uses NAME.weight and NAME.bias where the blueprint has them.
  Tensor linear(const std::string& name, const Tensor& x);  // add_bias(combine(product(x)))
  Tensor rms_norm(const std::string& name, const Tensor& x, double eps);
  Tensor layer_norm(const std::string& name, const Tensor& x, double eps);

  // A vocabulary-style embedding takes whole sequences and returns this rank's positions; any other, one vector an id.
  Tensor embedding(const std::string& name, const Tensor& ids);

  // The summed cross-entropy, with the scenario's label smoothing. The labels are whole sequences.
  Tensor lm_loss(const std::string& head, const std::string& weight, const Tensor& x, const Tensor& labels);

  // This rank's positions of an input [rows, sequence, ...] that needs no gradient.
  virtual Tensor split_sequence(const Tensor& x) { return x; }

  // The loss; on a stage that does not end the chain, zero.
  virtual Tensor pipeline(const Chain& chain);

  // Inside a region a row has `count` positions: their places in the whole row, on the CPU.
  virtual Tensor places(Index count) { return at::arange(count, at::kLong); }

  // The sum over all of a row's positions, from that over these. It passes no gradient.
  virtual Tensor over_positions(const Tensor& sum) { return sum; }

  // What `attend` does, in q's wide dtype. Returns [rows, heads, positions, head_dim].
  virtual Tensor attention(const std::string& site, const Attention& settings, const Tensor& q, const Tensor& k,
                           const Tensor& v);

  // The steps of a mixture: see mixture.cpp. `tokens` are sorted by expert, with `counts` of each, and so is the
  // result.
  virtual Tensor choose(const std::string& router, const Tensor& logits, Index top_k);
  virtual Tensor gates(const std::string& /*mixture*/, const Tensor& weights, const Tensor& /*chosen*/) {
    return weights;
  }
  virtual Tensor run_experts(const std::string& mixture, const Tensor& tokens, const Tensor& counts,
                             const Expert& expert);
  virtual Tensors leave_mixture(const std::string& /*mixture*/, const Tensor& y, const Tensor& tally) {
    return {y, tally};
  }

  // The mask depends on the seed, the step, `site` and each element's place in the window alone.
  virtual Tensor dropout(const std::string& site, const Tensor& x, double p, const Cut& cut);

  // x [..., in] times the transpose of weight [out, in], in the autocast dtype or else the module's compute dtype.
  Tensor matmul(const std::string& module, const Tensor& x, const Tensor& weight) const;

 protected:
  // Where an engine gathers weights, enters regions and recomputes. Linears, norms, embeddings and heads pass here too.
  virtual Tensors run_module(const std::string& name, const Tensors& inputs, const Body& body);

  // The steps of a linear, inside its module. The product includes LoRA's, so `combine` sums both at once.
  virtual Tensor product(const Linear& linear, const Tensor& x);
  virtual Tensor combine(const Linear& linear, const Tensor& product);
  virtual Tensor add_bias(const Linear& linear, const Tensor& y);

  // What `embedding` and `lm_loss` do inside their modules.
  virtual Tensor look_up(const std::string& name, const Tensor& ids);
  virtual Tensor cross_entropy(const std::string& head, const std::string& weight, const Tensor& x,
                               const Tensor& labels);

  // This one has the microbatch's row offset. An engine adds the offset along the cut.
  virtual Window window(const Tensor& x, const Cut& cut);

  // The largest magnitude of an operand in the whole microbatch, from the `local` one: a scalar in fp32 or fp64.
  // The gradient's is asked for during the backward pass.
  virtual Tensor amax(const Linear& /*linear*/, Operand /*operand*/, const Tensor& local) { return local; }

  const scenario::Scenario& scenario_;

 private:
  at::ScalarType product_type(const std::string& module) const;
  Tensor finish_norm(const std::string& name, const Tensor& y) const;
  Tensor to_float8(const Linear& linear, Operand operand, const Tensor& x);

  const Blueprint& blueprint_;
  scenario::Precision precision_;
  at::Device device_;
  Microbatch microbatch_;
  Watcher watcher_;
  Routing routing_;
};

}  // namespace gradparity::reference
