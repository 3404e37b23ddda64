// The needs that several faults share.
#pragma once

#include "harness/faults/fault.h"

namespace gradparity::faults {

// Whether the gradient is reduced over ranks that hold the same elements, or summed over tp.
bool has_replicas(const Facts& facts, const Placement& placement);
bool has_partials(const Facts& facts, const Placement& placement);

namespace needs {

Need several(const std::string& words, const AxisNames& axes);
Need ranks();
Need data_ranks();
Need tp();
Need no_sp();
Need fsdp_shards();
Need shards();     // by fsdp or tp
Need reduction();  // any of a gradient
Need trained();    // any parameter
Need microbatches();
Need second_step();
Need activations();
Need buffers();
Need dropout();
Need scaler();
Need no_scaler();
Need clipping();

}  // namespace needs
}  // namespace gradparity::faults
