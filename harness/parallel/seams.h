// The places where code from outside can change what a rank does. With nothing attached, the engine is correct.
#pragma once

#include <functional>
#include <vector>

#include "harness/parallel/shard.h"
#include "reference/context.h"
#include "reference/model.h"

namespace gradparity::parallel {

class Rank;

// Calls everything that is attached, in order. Each may change the arguments that it gets by reference.
template <class... Args>
class Seam {
 public:
  void operator+=(std::function<void(Args...)> hook) { hooks_.push_back(std::move(hook)); }
  void operator()(Args... args) const {
    for (const auto& hook : hooks_) hook(args...);
  }

 private:
  std::vector<std::function<void(Args...)>> hooks_;
};

// What a microbatch's summed loss is multiplied by.
struct Weighting {
  Index own_terms = 0;  // in this microbatch on this rank
  double loss = 1;      // 1 over the terms of the whole step
  double backward = 1;  // on top of that, for the backward pass alone: the loss scale
};

// One reduction of a gradient.
struct Route {
  enum class Over : std::uint8_t {
    shards,    // FSDP's reduce-scatter; only the dtype can change, and for the whole unit
    replicas,  // the data axes that are left
    tp,        // partial gradients
    stages,    // a tied weight's two ends
  };
  Over over = Over::replicas;
  AxisNames axes;
  DType dtype = DType::fp32;
  Reduce how = Reduce::sum;
  bool operator==(const Route&) const = default;
};

// The sums of tensor parallelism.
enum class TpSum : std::uint8_t { output, input_gradient };

struct NormPlan {
  AxisNames axes;  // over which the squares are summed
  bool count_replicas = false;
  bool keep_local = false;  // take part in the sum, but use this rank's own squares
  bool count_tied_twice = false;
  bool omit_experts = false;
};

struct UpdatePlan {
  scenario::Optimizer settings;
  bool apply = true;
  bool keep_state = true;
  bool local_blocks = false;  // Adam-mini's means span this rank's elements alone
};

struct Seams {
  // Building the rank
  Seam<reference::Blueprint&> blueprint;
  Seam<scenario::Precision&> precision;       // the one in use; the capture declares the scenario's
  Seam<const std::string&, Tensor&> initial;  // a whole parameter or buffer; undefined if the model lacks it

  // The forward and backward passes
  Seam<Rank&> before_step;
  Seam<std::vector<Range>&> rows;  // of the step's batch, one range per microbatch
  Seam<Weighting&> weighting;
  Seam<const std::string&, reference::Tensors&> module_output;
  Seam<const std::string&, std::string&> head_weight;
  Seam<const std::string&, TpSum, bool&> tp_sum;  // whether a module's sum is made
  Seam<const std::string&, bool&> bias_before_sum;
  Seam<reference::Window&, const reference::Cut&> dropout_window;
  Seam<std::string&, bool> dropout_site;  // and whether this is a recomputation
  Seam<AxisNames&> amax_axes;

  // Reductions
  Seam<int, bool&> sync;                             // whether replicas are reduced after this microbatch
  Seam<const std::string&, bool&> reduce_late_unit;  // one whose input needed no gradient, at the end of the pass
  Seam<const Shard&, Route&> route;
  Seam<Rank&> after_reduction;  // the gradient buffers are complete, and still scaled
  Seam<double&> unscale;
  Seam<Rank&> after_backward;  // every shard has its gradient

  // Clipping and the update
  Seam<AxisNames&> overflow_axes;
  Seam<NormPlan&> norm;
  Seam<double&> clip_coefficient;
  Seam<const Shard&, UpdatePlan&> update;
  Seam<Rank&> after_update;

  Seam<Rank&> between_microbatches;  // the gradient buffers hold the earlier ones

  // Pipelines
  Seam<int, reference::Tensors&> stage_gradients;  // of a microbatch, as they arrive from the next stage

  // Context parallelism
  Seam<reference::Batch&> batch;  // the step's, whole
  Seam<Tensor&> rotary_places;
  Seam<Tensor&, Tensor&> mask_places;  // of the queries and the keys
  Seam<bool&> return_key_gradients;    // to the ranks that the keys and values came from

  // Expert parallelism
  Seam<Tensor&> router_logits;         // for the choice alone
  Seam<Tensor&, const Tensor&> gates;  // and the experts that they weigh
};

// What every part of a rank works with.
struct Workspace {
  Collectives& collectives;
  const Seams& seams;
  const scenario::Scenario& scenario;
  const scenario::Precision& precision;
  at::Device device;

  at::TensorOptions options(DType type) const { return at::device(device).dtype(reference::scalar_type(type)); }
};

}  // namespace gradparity::parallel
