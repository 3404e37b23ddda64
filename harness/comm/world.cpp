#include "harness/comm/world.h"

#include <charconv>
#include <cstdlib>
#include <cstring>

#include "harness/comm/mpi/backend.h"
#include "harness/comm/threads.h"

namespace gradparity::comm {

std::unique_ptr<World> World::open(const WorldOptions& options) {
  return options.backend == Backend::threads ? open_threads(options) : mpi::open_world(options);
}

std::optional<int> launched_process() {
  for (const char* name : {"OMPI_COMM_WORLD_RANK", "PMIX_RANK", "PMI_RANK"}) {
    const char* text = std::getenv(name);
    int index = 0;
    if (text != nullptr && std::from_chars(text, text + std::strlen(text), index).ec == std::errc{}) return index;
  }
  return std::nullopt;
}

std::vector<std::string> describe_backends() {
  std::vector<std::string> backends = mpi::describe_backends();
  backends.insert(backends.begin(), "threads");
  return backends;
}

}  // namespace gradparity::comm
