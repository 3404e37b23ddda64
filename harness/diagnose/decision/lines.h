// Where in the user's code a finding lies.
#pragma once

#include "harness/capture/step.h"
#include "harness/diagnose/judgement.h"

namespace gradparity::diagnose::decision {

// Adds the module's class and, as the first note, the line that does what the finding is about, if the capture has
// them.
void point_at_line(Finding& finding, const capture::Step& step);

}  // namespace gradparity::diagnose::decision
