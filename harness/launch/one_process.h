// The command that runs a job as one process.
#pragma once

#include "harness/core/text.h"

namespace gradparity::launch {

// Changes what mpirun, deepspeed or accelerate is asked for. torchrun is told from within, wherever it is called.
Strings as_one_process(Strings command);

}  // namespace gradparity::launch
