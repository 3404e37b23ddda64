#include <ranges>

#include "harness/run/capture_policy.h"
#include "harness/run/step_spool.h"

namespace gradparity::run {
namespace {

// Elements that a forward pass keeps for one position of one row.
double kept_per_position(const parallel::RunSetup& job) {
  const reference::Blueprint& blueprint = job.model.blueprint();
  double kept = 0;
  for (const auto& [name, linear] : blueprint.linears()) {
    // A token passes through few of the experts: seldom more than eight.
    kept +=
        static_cast<double>(linear.in + 2 * linear.out) * (linear.expert ? std::min(1.0, 8.0 / blueprint.experts) : 1);
    if (linear.head_dim > 0)
      kept +=
          static_cast<double>(linear.out) / linear.head_dim * job.scenario.data.sequence / 2;  // attention's weights
  }
  double tokens = 0;
  for (const reference::Parameter& parameter : blueprint.parameters()) {
    if (blueprint.language && parameter.shape.size() == 2) tokens = std::max<double>(tokens, parameter.shape[0]);
  }
  return kept + 3 * tokens;
}

// Elements of the parameters.
struct Counts {
  double all = 0, trained = 0;
  double held = 0, held_trained = 0;  // by all ranks together
  double unsharded = 0;               // of `held`, those that FSDP does not cut
  double largest = 0, width = 0;
  double gathered = 0;  // by one FSDP rank at a time: its root unit and its largest other
};

Counts counts_of(const parallel::RunSetup& job) {
  const Mesh mesh = job.layout.mesh();
  Counts counts;
  std::map<std::string, double> units;
  for (const parallel::Placement& placement :
       parallel::place_parameters(job.model.blueprint(), job.layout, job.scenario.sharding)) {
    double count = 1;
    for (Index size : placement.parameter->shape) count *= static_cast<double>(size);
    const double held = count * mesh.size(placement.replica_axes) * static_cast<double>(placement.stages.size()) *
                        (placement.dim ? 1 : job.layout.tensor_ranks());
    counts.all += count;
    counts.held += held;
    counts.trained += placement.parameter->trainable ? count : 0;
    counts.held_trained += placement.parameter->trainable ? held : 0;
    counts.largest = std::max(counts.largest, count);
    if (placement.wrapper == parallel::Wrapper::fsdp) {
      units[placement.unit] += count;
    } else {
      counts.unsharded += held;
    }
    if (placement.parameter->shape.size() == 1 && counts.width == 0) counts.width = count;
  }
  const double root = std::exchange(units[""], 0);
  counts.gathered = (root + std::ranges::max(units | std::views::values)) / job.layout.tensor_ranks();
  return counts;
}

// Bytes of an element.
struct Sizes {
  Sizes(const scenario::Precision& precision, const scenario::Train& train)
      : master(size_of(precision.master)),
        compute(size_of(precision.compute)),
        reduce(size_of(precision.reduce)),
        copy(precision.compute == precision.master ? 0 : compute),
        trained(size_of(precision.accumulate) + (precision.accumulate == precision.master ? 0 : master) +
                master * (train.optimizer.kind == scenario::Optimizer::Kind::adamw ? 2 : 1)) {}

  double master, compute, reduce;
  double copy;     // of a weight, for the passes
  double trained;  // its gradient and the optimizer's state
};

// A gradient of the largest weight may come in two parts before it is added, and its update has two temporaries.
double unsharded_step(const Counts& counts, const Sizes& sizes) {
  return (sizes.master + sizes.copy) * counts.all + sizes.trained * counts.trained + 2 * sizes.master * counts.largest;
}

double all_ranks(const parallel::RunSetup& job, const Counts& counts, const Sizes& sizes) {
  const double passing =
      std::max(3 * sizes.compute * counts.largest / job.layout.tensor_ranks(),
               counts.gathered * (sizes.compute + std::max(2 * sizes.compute, sizes.reduce + sizes.compute)));
  return sizes.master * counts.held + sizes.trained * counts.held_trained + sizes.copy * counts.unsharded +
         job.layout.ranks() * passing;
}

}  // namespace

Index parameter_count(const reference::Blueprint& blueprint) {
  Index count = 0;
  for (const reference::Parameter& parameter : blueprint.parameters()) count += elements(parameter.shape);
  return count;
}

Footprint footprint_of(const parallel::RunSetup& job, const MemoryMode& mode, int processes, bool saved) {
  constexpr double kSketchBytes = 4096, kSlack = 1.1;
  constexpr double kLibraries = 128 << 20;  // threads' stacks, and the buffers of matrix products
  const scenario::Scenario& scenario = job.scenario;
  const reference::Blueprint& blueprint = job.model.blueprint();
  const Counts counts = counts_of(job);
  const scenario::Precision exact = scenario::Precision::of(mode.truth);
  const Sizes sizes(job.precision, scenario.train), truth(exact, scenario.train);
  const double ranks = job.layout.ranks(), here = processes == 0 ? 1 : std::min(1.0, processes / ranks);
  const double positions = 1.0 * scenario.data.batch * scenario.data.sequence;

  // A step's capture has the weights twice and the gradients twice. The truth's clipped gradients are let go.
  const auto captured = [&](double whole, double blocks) { return mode.sketch ? kSketchBytes * blocks : whole; };
  const double keys = 4.0 * std::ssize(blueprint.parameters());
  const double baselines = captured(
      truth.master * (counts.all + 2 * counts.trained) + sizes.master * (counts.all + 3 * counts.trained), 2 * keys);
  const double candidate = captured(sizes.master * 2 * (counts.held + counts.held_trained), ranks * keys);
  const double outputs = job.activations ? 3.0 * std::ssize(blueprint.watched) : 0;
  const double watched =
      outputs * positions * counts.width * (truth.master + sizes.master * (1 + job.layout.tensor_ranks()));
  const double common = scenario.train.steps > 1 && scenario.train.common_weights ? 4 * counts.trained : 0;

  const double resident = std::min(scenario.train.steps, kStepsInMemory);
  // Captures from other processes are copied once on their way.
  const double sharded = here * all_ranks(job, counts, sizes) + candidate * (processes == 0 ? resident : resident + 1);
  // A run with experts has its baselines made after it, while its own steps wait.
  const bool routes = blueprint.experts > 0;
  const double unsharded =
      std::max(unsharded_step(counts, truth), unsharded_step(counts, sizes)) + (routes ? resident * candidate : 0);
  // A pipeline's stages keep several microbatches at a time.
  const double kept = std::max(truth.master / scenario.train.accumulation, job.layout.pp > 1 ? sizes.master : 0);
  const double waiting = common + baselines + (routes || saved ? candidate : 0) +
                         captured(watched, outputs * scenario.data.batch * (2 + job.layout.tensor_ranks()));
  return {.weights = kSlack * (std::max(sharded, unsharded) + common + resident * baselines) + kLibraries,
          .activations = positions * kept * kept_per_position(job) + watched * (mode.sketch ? 1 : resident),
          .disk = scenario.train.steps > kStepsInMemory ? scenario.train.steps * waiting : 0};
}

}  // namespace gradparity::run
