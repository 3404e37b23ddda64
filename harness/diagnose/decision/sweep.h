// What the runs of a sweep amount to, and what they say about each other.
#pragma once

#include <vector>

#include "harness/diagnose/judgement.h"

namespace gradparity::diagnose::decision {

struct RunVerdict {
  std::string layout, precision;
  Verdict verdict = Verdict::inconclusive;
  bool refused = false;  // it never started
};

// Made from a report's runs wherever it is wanted.
struct RunVerdicts : std::vector<RunVerdict> {
  template <class Run>
  RunVerdicts(const std::vector<Run>& runs) {
    for (const Run& run : runs) push_back({run.layout, run.precision, run.judgement.verdict, run.refused});
  }
};

// Fail if any run failed; else pass if all that started passed, and at least one did.
Verdict overall_verdict(const RunVerdicts& runs);

// Such as "ddp and fsdp pass; every layout with tp fails". Only runs with a verdict count, and there are no notes
// unless one failed.
Strings blame_axes(const RunVerdicts& runs);

}  // namespace gradparity::diagnose::decision
