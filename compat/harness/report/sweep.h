// What the runs of a sweep say about each other.
#pragma once

#include <vector>

#include "harness/report/report.h"

namespace gradparity::report {

// Notes for `Report::notes`, such as "ddp and fsdp pass; every layout with tp fails". Only runs with a verdict count,
// and there are no notes unless one failed.
Strings sweep_notes(const std::vector<Run>& runs);

}  // namespace gradparity::report
