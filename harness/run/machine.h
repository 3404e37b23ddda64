// Where ranks run: the back end's processes, and the device.
#pragma once

#include <c10/core/Device.h>

#include "harness/cli/options.h"
#include "harness/comm/world.h"
#include "harness/report/report.h"
#include "harness/scenario/scenario.h"

namespace gradparity::run {

std::string torch_version();

class Machine {
 public:
  // Throws Unavailable if the back end or the device is missing. It never falls back to another.
  Machine(const cli::LaunchOptions& options, std::function<int(const comm::Failure&)> on_fatal);

  comm::World& world() const { return *world_; }
  bool leads() const { return world_->process() == 0; }
  bool threaded() const { return backend_ == comm::Backend::threads; }
  at::Device device() const { return device_; }

  // The leader reads it and sends it to the other processes, whose nodes may lack the file.
  scenario::Scenario read_scenario(const cli::ScenarioOptions& options) const;

  // Lets the calling thread's kernels use its share of the cores, where `ranks` run at once.
  void use_cores(int ranks, bool large) const;

  // Fills in the versions, the back end and the device.
  void describe(report::Report& report) const;

 private:
  comm::Backend backend_;
  at::Device device_ = at::kCPU;
  int cores_;
  std::unique_ptr<comm::World> world_;
};

}  // namespace gradparity::run
