// What the engine's outputs must leave alone.
#pragma once

#include "harness/report/outputs.h"
#include "harness/scenario/scenario.h"

namespace gradparity::run {

// Throws InputError if a target is the scenario's file, its data or one of its checkpoint's. Takes a LayoutRunner's
// scenario, whose files have been found.
void spare_inputs(const report::Targets& targets, const scenario::Scenario& scenario);

// Throws InputError unless `folder` is missing, or holds nothing but a capture that the engine wrote.
void check_own_capture(const Path& folder);

}  // namespace gradparity::run
