// The ranks of one run, taken through it a step at a time.
#pragma once

#include "harness/run/baselines.h"

namespace gradparity::run {

// Every process of the job makes one, and calls `step` alike. Between steps the ranks are at rest, so no time-out runs
// while the leader judges.
class ShardedRun {
 public:
  // Only the leader's `policy` counts. The machine and the faults must outlive it.
  ShardedRun(parallel::RunSetup job, const std::vector<scenario::Fault>& faults, const Machine& machine,
             CapturePolicy policy);

  // Runs the next step from the leader's `weights`, if it has any. The leader gets all ranks' records; the others get
  // null, as it does after a failure.
  std::shared_ptr<const capture::Step> step(const WeightParts& weights);

  const std::optional<comm::Failure>& failure() const { return failure_; }

  // On the leader.
  const report::OptimizerBytes& optimizer_bytes() const { return bytes_; }
  const std::vector<reference::NamedTensors>& routing() const { return routing_; }  // by step: the experts chosen

 private:
  struct Seat {
    parallel::Seams seams;
    std::optional<parallel::Rank> rank;  // where it runs in this process
    capture::Record record;
    reference::NamedTensors routing;
  };

  void begin(const WeightParts& weights);
  void be_rank(comm::Communicator& communicator);
  void gather();

  parallel::RunSetup job_;
  const std::vector<scenario::Fault>& faults_;
  const Machine& machine_;
  CapturePolicy policy_;
  bool large_;
  int step_ = -1;
  std::vector<Seat> seats_;
  std::optional<comm::Failure> failure_;
  report::OptimizerBytes bytes_;
  std::vector<reference::NamedTensors> routing_;
};

}  // namespace gradparity::run
