// Quantised weights that are kept in a float dtype, as QLoRA's are under FSDP, have bit patterns that read as NaNs.
#pragma once

#include "harness/capture/step.h"

namespace gradparity::diagnose::evidence {

// The step without the frozen weights that are full of NaNs, if none of those has reached a gradient.
std::shared_ptr<const capture::Step> without_packed_weights(const std::shared_ptr<const capture::Step>& step);

}  // namespace gradparity::diagnose::evidence
