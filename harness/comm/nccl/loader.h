// Finds the NCCL plug-in in the library folder beside the program's own.
#pragma once

#include <optional>
#include <string>

#include "harness/comm/nccl/plugin.h"

namespace gradparity::comm::nccl {

// Throws Unavailable, saying what is missing.
const Plugin& load_plugin();

// Nothing if this build has no plug-in.
std::optional<std::string> library_version();

}  // namespace gradparity::comm::nccl
