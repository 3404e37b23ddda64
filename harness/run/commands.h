// The commands that need LibTorch. Each returns its exit code, or throws InputError or Unavailable.
#pragma once

#include "harness/cli/options.h"
#include "harness/scenario/scenario.h"

namespace gradparity::run {

int run_command(const cli::RunOptions& options);
int bisect_command(const cli::BisectOptions& options);
int selftest_command(const cli::SelftestOptions& options);
int faults_command(bool json);

inline scenario::Scenario read_scenario(const cli::ScenarioOptions& options) {
  return scenario::read_scenario(options.path, {options.layouts, options.precisions, options.faults, options.seed});
}

}  // namespace gradparity::run
