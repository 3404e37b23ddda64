#include "harness/diagnose/decision/sweep.h"
#include "harness/report/sweep.h"

namespace gradparity::report {

namespace decision = diagnose::decision;

diagnose::Verdict overall_verdict(const std::vector<Run>& runs) { return decision::overall_verdict(runs); }

Strings sweep_notes(const std::vector<Run>& runs) { return decision::blame_axes(runs); }

}  // namespace gradparity::report
