// How the light program reaches the engine.
#pragma once

#include "harness/cli/commands.h"

namespace gradparity::cli {

// The engine that is linked in. If there is none, this process becomes the `gradparity-engine` beside it, with the
// same arguments. Throws Unavailable, with what is missing and how to get it, where that cannot run.
const Engine& engine_of(const Invocation& invocation);

}  // namespace gradparity::cli
