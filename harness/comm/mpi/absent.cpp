// Takes the place of this folder in a build without MPI.
#include "harness/comm/world.h"
#include "harness/core/error.h"

namespace gradparity::comm {

std::unique_ptr<World> open_processes(const WorldOptions& /*options*/) {
  throw Unavailable(
      "this build has no MPI, which the mpi and nccl back ends need. Start one process, without a launcher, with "
      "--backend threads, or build where MPI is installed");
}

std::vector<std::string> describe_backends() { return {"threads"}; }

int finish_job(int code, const std::string& /*why*/) { return code; }

}  // namespace gradparity::comm
