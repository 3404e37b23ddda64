// What one capture holds.
#pragma once

#include "harness/capture/capture.h"

namespace gradparity::diagnose {

struct TensorSummary {
  std::string key;
  Shape shape;
  DType dtype = DType::fp32;
  std::string placement;  // "fsdp: dim 0, tp: replicated"
  double norm = 0;        // NaN if part of it is missing
  Index bytes = 0;        // over all ranks
};

struct StepSummary {
  Index step = 0;
  std::vector<TensorSummary> tensors;
  Index bytes = 0, collectives = 0;
};

StepSummary summarize(const capture::Step& step);

}  // namespace gradparity::diagnose
