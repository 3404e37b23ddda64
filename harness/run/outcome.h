// What a run that ended early means, and whether an outcome is the expected one.
#pragma once

#include "harness/comm/world.h"
#include "harness/report/report.h"
#include "harness/scenario/scenario.h"

namespace gradparity::run {

// A proven mismatch is a finding; anything else leaves no verdict. A finding of an earlier step stays the root cause.
void add_failure(const comm::Failure& failure, Index step, const Mesh& mesh, diagnose::Judgement& judgement);

// How the run differs from what is expected; nothing if it doesn't.
std::optional<std::string> surprise(const report::Run& run, const scenario::Expect& expect);

}  // namespace gradparity::run
