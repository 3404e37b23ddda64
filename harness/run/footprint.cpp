#include "harness/run/footprint.h"

#include "harness/comm/memory.h"
#include "harness/core/error.h"

namespace gradparity::run {
namespace {

struct Parts {
  double weights = 0, activations = 0;
};

// Elements that a forward pass keeps for one position of one row.
double kept_per_position(const parallel::Job& job) {
  const reference::Blueprint& blueprint = job.model.blueprint();
  double kept = 0;
  for (const auto& [name, linear] : blueprint.linears()) {
    kept += static_cast<double>(linear.in + 2 * linear.out);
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

Parts parts_of(const parallel::Job& job, bool in_processes, bool sketched) {
  const scenario::Scenario& scenario = job.scenario;
  const reference::Blueprint& blueprint = job.model.blueprint();
  const Mesh mesh = job.layout.mesh();
  double all = 0, trained = 0, held = 0, held_trained = 0, width = 0;
  for (const parallel::Placement& placement : parallel::place_parameters(blueprint, job.layout, scenario.sharding)) {
    double count = 1;
    for (Index size : placement.parameter->shape) count *= static_cast<double>(size);
    const double copies = 1.0 * mesh.size(placement.replica_axes) * static_cast<double>(placement.stages.size()) *
                          (placement.dim ? 1 : job.layout.tensor_ranks());
    all += count;
    held += count * copies;
    trained += placement.parameter->trainable ? count : 0;
    held_trained += placement.parameter->trainable ? count * copies : 0;
    if (placement.parameter->shape.size() == 1 && width == 0) width = count;
  }
  const double steps = scenario.train.steps, master = size_of(job.precision.master);
  // A step's capture has the weights twice and the gradients twice. The unsharded ones share the weights that all
  // runs start from, and the truth's clipped gradients are let go.
  const double truth = 8 * steps * (all + 2 * trained), reference = master * steps * (all + 3 * trained);
  // A rank sketches each step as it ends.
  const double candidate = master * (sketched ? 1 : steps) * 2 * (held + held_trained);
  const double working = master * (held + 4 * held_trained);
  // Captures from other processes are copied once on their way.
  const double weights = truth + (job.precision == scenario::Precision::of(DType::fp64) ? 0 : reference) + candidate +
                         std::max(working, in_processes && !sketched ? candidate : 0);
  const double positions = 1.0 * scenario.data.batch * scenario.data.sequence;
  const double watched =
      job.activations ? 3 * steps * width * blueprint.watched.size() * (12 + master * job.layout.tensor_ranks()) : 0;
  // A pipeline's stages keep several microbatches at a time.
  const double kept = std::max(8.0 / scenario.train.accumulation, job.layout.pp > 1 ? master : 0);
  return {weights, positions * (kept * kept_per_position(job) + watched)};
}

}  // namespace

Index parameter_count(const reference::Blueprint& blueprint) {
  Index count = 0;
  for (const reference::Parameter& parameter : blueprint.parameters()) count += elements(parameter.shape);
  return count;
}

double footprint(const parallel::Job& job, bool in_processes, bool sketched) {
  const Parts parts = parts_of(job, in_processes, sketched);
  return parts.weights + parts.activations;
}

void check_footprint(const parallel::Job& job, bool in_processes, bool sketched) {
  const Parts parts = parts_of(job, in_processes, sketched);
  const comm::MemoryRoom room = comm::available_memory();
  if (parts.weights + parts.activations <= static_cast<double>(room.bytes)) return;
  throw InputError("{}: {} in {} needs about {} of memory, and {} leaves {}; {}", job.scenario.where(),
                   job.layout.name(), job.precision.name, in_bytes(parts.weights + parts.activations), room.limit,
                   in_bytes(static_cast<double>(room.bytes)),
                   parts.weights > parts.activations
                       ? "shrink train.steps, the model's layers or dim, or the number of replicas"
                       : "shrink data.sequence or data.batch, or raise train.accumulation");
}

}  // namespace gradparity::run
