// The datatypes and operators with which MPI reduces our dtypes.
#pragma once

#include <mpi.h>

#include "harness/comm/communicator.h"

namespace gradparity::comm::mpi {

struct Reduction {
  MPI_Datatype type;
  MPI_Op op;
};

// It gives a sum for Reduce::avg. MPI must have started; what this registers lasts until MPI ends.
//
// Sums of 32 and 64 bits are MPI's own. The rest is registered, and computes as `reduce` does: MPI has no narrow
// floats, its maxima may drop a NaN, and Open MPI's vector code lets narrow integers saturate.
Reduction reduction_for(DType dtype, Reduce how);

}  // namespace gradparity::comm::mpi
