// The commands that need LibTorch, and what they share.
#pragma once

#include "harness/cli/options.h"
#include "harness/comm/world.h"
#include "harness/core/json.h"
#include "harness/faults/fault.h"
#include "harness/report/outputs.h"
#include "harness/report/report.h"
#include "harness/scenario/scenario.h"

namespace gradparity::run {

// Each returns its exit code, or throws InputError or Unavailable.
int run_command(const cli::RunOptions& options);
int bisect_command(const cli::BisectOptions& options);
int selftest_command(const cli::SelftestOptions& options);
int faults_command(bool json);

// A small model under every kind of layout and precision, with what the fault needs, but without the fault.
Json scenario_for(const faults::Fault& fault);

// A correct scenario with one layout and one precision, drawn over models, sizes, meshes and features.
Json random_scenario(Index seed);

// Throws InputError if a target is the scenario's file, its data or one of its checkpoint's. Takes a LayoutRunner's
// scenario, whose files have been found.
void spare_inputs(const report::Targets& targets, const scenario::Scenario& scenario);

// Throws InputError unless `folder` is missing, or holds nothing but a capture that the engine wrote.
void check_own_capture(const Path& folder);

// A proven mismatch is a finding; anything else leaves no verdict. A finding of an earlier step stays the root cause.
void add_failure(const comm::Failure& failure, Index step, const Mesh& mesh, diagnose::Judgement& judgement);

// How the run differs from what is expected; nothing if it doesn't.
std::optional<std::string> surprise(const report::Run& run, const scenario::Expect& expect);

}  // namespace gradparity::run
