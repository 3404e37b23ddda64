// Whether a run's tensors and calls bear out the roles of its axes.
#pragma once

#include "harness/capture/step.h"
#include "harness/diagnose/stage.h"

namespace gradparity::diagnose::decision {

// Under a wrong role, a correct run would look broken.
Doubt misread_axis(const capture::Step& step);

}  // namespace gradparity::diagnose::decision
