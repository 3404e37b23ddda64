// Whether a run's tensors and calls bear out the roles of its axes.
#pragma once

#include "harness/capture/step.h"

namespace gradparity::diagnose::decision {

// Why the step allows no verdict, or an empty string. Under a wrong role, a correct run would look broken.
std::string misread_axis(const capture::Step& step);

}  // namespace gradparity::diagnose::decision
