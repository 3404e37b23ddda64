// Starting MPI so that a failure ends with our exit code.
#pragma once

#include "harness/comm/world.h"

namespace gradparity::comm::mpi {

// MPI ends a process that it cannot start, mostly with exit 1, which is our code for a divergence. While a guard lives,
// such an end goes through `on_fatal`, which gives the code. `options` must outlive it.
class StartGuard {
 public:
  explicit StartGuard(const WorldOptions& options);
  StartGuard(const StartGuard&) = delete;
  StartGuard& operator=(const StartGuard&) = delete;
  ~StartGuard();
};

// Initialises MPI for several threads, or ends the process.
void start();

}  // namespace gradparity::comm::mpi
