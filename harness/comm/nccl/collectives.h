// Collectives on device memory: an NCCL communicator for each group, set up over MPI.
#pragma once

#include <map>
#include <optional>
#include <set>
#include <string>

#include "harness/comm/mpi/job.h"
#include "harness/comm/nccl/plugin.h"

namespace gradparity::comm::nccl {

// Throws Unavailable, saying what is missing.
const Plugin& load_plugin();

// Nothing if this build has no plug-in.
std::optional<std::string> library_version();

class DeviceCollectives {
 public:
  // Every process calls it, and takes its node-local GPU. If one cannot, all throw Unavailable.
  DeviceCollectives(mpi::Membership& job, double timeout_seconds);
  ~DeviceCollectives() { reset(); }

  // The whole group calls it, having agreed on the operation. It returns when the device has finished, so at most one
  // communicator is ever at work on a GPU, and an error belongs to the call that caused it.
  void perform(const Request& request, const Operation& operation);
  void perform(const Collective& call, const Exchange& exchange);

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
  DeviceGroup& group_for(const std::vector<int>& group, int index);
  void wait(DeviceGroup& device_group, const std::string& what) const;

  mpi::Membership& job_;
  double timeout_;
  const Plugin* plugin_ = nullptr;
  std::map<std::vector<int>, std::unique_ptr<DeviceGroup>> groups_;  // by group
  std::set<std::vector<int>> introduced_;  // the groups that have had an id since the last reset
};

}  // namespace gradparity::comm::nccl
