// The commands that need LibTorch. Each returns its exit code, or throws InputError or Unavailable.
#pragma once

#include "harness/cli/options.h"

namespace gradparity::run {

int run_command(const cli::RunOptions& options);
int bisect_command(const cli::BisectOptions& options);
int selftest_command(const cli::SelftestOptions& options);
int faults_command(bool json);

}  // namespace gradparity::run
