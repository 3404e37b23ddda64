// Where in a sharded model a finding lies.
#pragma once

#include "harness/capture/step.h"
#include "harness/diagnose/judgement.h"

namespace gradparity::diagnose::decision {

// Adds the pipeline stage that alone holds the finding's tensors, and the experts that they are.
void place_in_model(Finding& finding, const capture::Step& step);

}  // namespace gradparity::diagnose::decision
