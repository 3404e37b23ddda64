// Which collectives the mpi back end uses, seen through MPI's profiling interface.
#include <algorithm>
#include <mpi.h>

#include "tests/comm/harness.h"

namespace {

int all_reduces = 0, most_elements = 0;

}  // namespace

int MPI_Iallreduce(const void* input, void* output, int count, MPI_Datatype type, MPI_Op op, MPI_Comm comm,
                   MPI_Request* request) {
  ++all_reduces;
  most_elements = std::max(most_elements, count);
  return PMPI_Iallreduce(input, output, count, type, op, comm, request);
}

namespace gradparity::comm::test {
namespace {

TEST_CASE("MPI's own all-reduce runs, a chunk at a time, unless sums are ordered", "[.mpi]") {
  const auto world = open_world(60, 400);
  all_reduces = most_elements = 0;
  check_passes(world->run(mesh_of(6), [](Communicator& comm) { count_heads(comm, {"a"}, 250); }));
  CHECK(all_reduces == (ordered_sums() ? 0 : 3));
  CHECK(most_elements == (ordered_sums() ? 0 : 100));
}

}  // namespace
}  // namespace gradparity::comm::test
