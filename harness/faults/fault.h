// A deliberate bug. It changes what the engine does, through the seams alone, and never touches a capture.
#pragma once

#include <functional>

#include "harness/diagnose/names.h"
#include "harness/parallel/rank.h"

namespace gradparity::faults {

using diagnose::Cause;
using parallel::Placement;
using parallel::Rank;
using parallel::RunSetup;
using parallel::Seams;
using parallel::Shard;
using reference::Tensor;

// What is known before any rank starts.
struct Facts {
  const RunSetup& job;
  const scenario::Fault& limits;
  std::vector<Placement> chosen;  // the trained parameters that the fault is limited to

  int size(const AxisNames& axes) const { return job.layout.mesh().size(axes); }
  const reference::Blueprint& blueprint() const { return job.model.blueprint(); }
  bool any(const std::function<bool(const Placement&)>& test) const { return std::ranges::any_of(chosen, test); }
};

// Something without which a fault would change nothing.
struct Need {
  std::string words;  // "more than one data rank"
  std::function<bool(const Facts&)> met;
};

// One fault on one rank. Hooks keep a copy.
class Scope {
 public:
  Scope(std::shared_ptr<const Facts> facts, int rank, const int& step)
      : facts_(std::move(facts)), rank_(rank), step_(&step) {}

  const Facts& facts() const { return *facts_; }
  const RunSetup& job() const { return facts_->job; }
  int index(const std::string& axis) const { return job().layout.mesh().index_of(rank_, axis); }
  double factor(double usual) const { return facts_->limits.factor.value_or(usual); }

  bool now() const;                          // in this step, and on this rank
  bool hits(const std::string& name) const;  // and on this parameter or module
  bool in_this_step() const { return !facts_->limits.step || *facts_->limits.step == *step_; }

  // For a fault that strikes one rank: one of those given, or else the last.
  bool strikes() const { return now() && (!facts_->limits.ranks.empty() || rank_ + 1 == job().layout.ranks()); }

 private:
  std::shared_ptr<const Facts> facts_;
  int rank_;
  const int* step_;
};

// For Fault::attach: calls `change(scope, arguments...)` at a seam, in the steps and on the ranks that the fault has.
template <class... Arguments>
auto on(parallel::Seam<Arguments...> Seams::* seam, auto change) {
  return [=](Seams& seams, const Scope& scope) {
    seams.*seam += [=](Arguments... arguments) {
      if (scope.now()) change(scope, arguments...);
    };
  };
}

// Calls `change(scope, shard, rank)` for each finished gradient that the fault hits.
auto on_gradients(auto change) {
  return on(&Seams::after_backward, [=](const Scope& scope, Rank& rank) {
    for (const Shard& shard : rank.shards()) {
      if (shard.grad.defined() && scope.hits(shard.name())) change(scope, shard, rank);
    }
  });
}

// The ways in which a scenario may limit a fault. All ranks must agree on their collectives, so a fault that changes
// those cannot be limited to some ranks.
enum Limit : std::uint8_t { kParameters = 1, kRanks = 2, kStep = 4, kFactor = 8 };

struct Fault {
  std::string name;
  diagnose::Named<Cause> cause;  // that the judge must name; empty for a crash or a hang, which tests how a job ends
  std::string mechanism;
  unsigned limits = 0;
  std::vector<Need> needs;
  std::function<void(Seams&, const Scope&)> attach;
  std::string example = "{}";  // JSON, merged into the self-test's scenario so that the needs can be met
};

using Faults = std::vector<Fault>;

// One file each.
Faults reduction_faults();
Faults scaling_faults();
Faults clipping_faults();
Faults cast_faults();
Faults state_faults();
Faults arithmetic_faults();
Faults update_faults();
Faults rank_faults();
Faults pipeline_faults();
Faults context_faults();
Faults expert_faults();

}  // namespace gradparity::faults
