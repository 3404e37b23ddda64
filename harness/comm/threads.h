// The back end that runs every rank as a thread of this process.
#pragma once

#include "harness/comm/world.h"

namespace gradparity::comm {

std::unique_ptr<World> open_threads(const WorldOptions& options);

}  // namespace gradparity::comm
