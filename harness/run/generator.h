// Scenarios for the self-test.
#pragma once

#include "harness/core/json.h"
#include "harness/faults/fault.h"

namespace gradparity::run {

// A small model under every kind of layout and precision, with what the fault needs, but without the fault.
Json scenario_for(const faults::Fault& fault);

// A correct scenario with one layout and one precision, drawn over models, sizes, meshes and features.
Json random_scenario(Index seed);

}  // namespace gradparity::run
