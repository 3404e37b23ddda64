// The back ends that run a rank per process: mpi, and nccl, which differs only in how the data moves.
#pragma once

#include "harness/comm/world.h"

namespace gradparity::comm::mpi {

std::unique_ptr<World> open_world(const WorldOptions& options);
std::string library_version();
std::vector<std::string> describe_backends();

}  // namespace gradparity::comm::mpi
