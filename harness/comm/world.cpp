#include "harness/comm/world.h"

#include "harness/comm/mpi/backend.h"

namespace gradparity::comm {

std::unique_ptr<World> World::open(const WorldOptions& options) {
  return options.backend == Backend::threads ? open_threads(options) : mpi::open_world(options);
}

std::vector<std::string> describe_backends() {
  std::vector<std::string> backends = mpi::describe_backends();
  backends.insert(backends.begin(), "threads");
  return backends;
}

}  // namespace gradparity::comm
