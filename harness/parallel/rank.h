// One rank of a sharded run. It holds only its own part of the model, and learns the rest through collectives.
#pragma once

#include <array>
#include <deque>

#include "harness/parallel/context.h"
#include "harness/parallel/ddp.h"
#include "harness/parallel/optimizer.h"
#include "reference/model.h"

namespace gradparity::parallel {

// Sees each stage of a step as it is made. It must copy what it keeps.
class Observer {
 public:
  virtual ~Observer() = default;
  virtual void on_shard(const std::string& /*kind*/, const Shard& /*shard*/, const Tensor& /*values*/) {}
  virtual void on_whole(const reference::Record& /*record*/) {}  // a buffer, an input or a scalar
  virtual void on_term(const reference::Record& /*record*/) {}   // to be summed over the data axes and cp
  // An activation, its gradient, or under cp an input. Where a rank's positions lie apart, each stretch comes alone.
  virtual void on_activation(const reference::Record& /*record*/, Range /*positions*/, Index /*sequence*/) {}

  // A gradient of the shard's local tensor, as autograd produced it.
  struct Contribution {
    Tensor values;
    int microbatch = 0;
    double scale = 1;    // undoes the loss scale
    bool added = false;  // autograd adds it to an earlier one, in its own dtype
  };
  virtual void on_contribution(const Shard& /*shard*/, const Contribution& /*contribution*/) {}

  virtual void on_term_weights(const std::vector<double>& /*by_microbatch*/) {}  // in the loss
  virtual void on_routing(const reference::NamedTensors& /*chosen*/) {}          // see reference::Routing
};

// The model and the scenario must outlive the rank.
struct RunSetup {
  const reference::Model& model;
  const scenario::Scenario& scenario;
  scenario::Layout layout;
  scenario::Precision precision;
  at::Device device = at::kCPU;
  bool activations = false;
};

class Rank {
 public:
  Rank(RunSetup job, comm::Communicator& communicator, const Seams& seams);

  // Keeps this rank's part of each of these whole weights, as when a checkpoint is loaded.
  void load_weights(const reference::NamedTensors& weights);

  // Returns false if the loss scaler skipped the update.
  bool step(int number, Observer& observer);

  Collectives& collectives() { return collectives_; }
  std::deque<Shard>& shards() { return shards_; }
  std::vector<GradientBuffer*> gradient_buffers();
  const ShardedOptimizer& optimizer() const { return optimizer_; }

 private:
  // This rank's share of a microbatch.
  struct Part {
    reference::Batch batch;  // with whole rows
    Index first_row = 0, rows = 0, terms = 0;
  };

  std::deque<Shard> make_shards() const;
  std::vector<Shard*> kept_by(Wrapper wrapper);
  std::vector<Shard*> whole_experts();
  std::array<Ddp*, 3> wrappers() { return {&ddp_, &apart_, &experts_}; }
  Tensor initial(const std::string& name) const;
  std::vector<Range> own_rows() const;
  std::vector<std::pair<Tensor, unsigned>> watch_contributions(Observer& observer);
  void show_positions(Observer& observer, const reference::Record& record, Range own) const;
  std::vector<Part> load_batch(int number, Observer& observer);
  void run_passes(int number, Observer& observer);
  void finish_gradients();
  bool overflowed();
  void clip(Observer& observer);
  void show(Observer& observer, const std::string& kind, Tensor Shard::* values) const;

  RunSetup job_;
  const Seams& seams_;
  Collectives collectives_;
  reference::Blueprint blueprint_;
  Workspace workspace_;
  std::deque<Shard> shards_;
  reference::NamedTensors buffers_;
  Ddp ddp_, apart_, experts_;
  Fsdp fsdp_;
  ShardedContext context_;
  ShardedOptimizer optimizer_;
  double loss_scale_;
};

}  // namespace gradparity::parallel
