// Collectives on device memory: an NCCL communicator for each group, set up over MPI.
#pragma once

#include <map>
#include <set>

#include "harness/comm/mpi/job.h"
#include "harness/comm/nccl/plugin.h"

namespace gradparity::comm::nccl {

class DeviceCollectives {
 public:
  // Every process calls it, and takes its node-local GPU. If one cannot, all throw Unavailable.
  DeviceCollectives(mpi::Job& job, double timeout_seconds);
  ~DeviceCollectives() { reset(); }

  // The whole group calls it, having agreed on the operation. It returns when the device has finished, so at most one
  // communicator is ever at work on a GPU, and an error belongs to the call that caused it.
  void perform(const Request& request, const Operation& operation);
  void perform(const Collective& call, const Trade& trade);

  // Called in place of `perform` by a rank that has failed, so that the rest of the group does not wait to connect.
  void decline(const std::vector<int>& group);

  void copy(const Buffer& from, const Buffer& to, void* stream) const { plugin_->copy(from, to, stream); }

  // Aborts every communicator, that of the `busy` group first. After a failed run all processes call it, so that they
  // agree on which ones exist.
  void reset(const std::vector<int>& busy = {});

 private:
  template <class Start>
  void run(const Collective& call, const std::vector<int>& group, int index, Start start);
  void abort_all(const std::vector<int>& busy);
  UniqueId hand_round(const std::vector<int>& group, UniqueId id);
  Clique& clique_for(const std::vector<int>& group, int index);
  void wait(Clique& clique, const std::string& what) const;

  mpi::Job& job_;
  double timeout_;
  const Plugin* plugin_ = nullptr;
  std::map<std::vector<int>, std::unique_ptr<Clique>> cliques_;  // by group
  std::set<std::vector<int>> introduced_;                        // the groups that have had an id since the last reset
};

}  // namespace gradparity::comm::nccl
