// How each stage of a run came out.
#pragma once

#include "harness/diagnose/judgement.h"

namespace gradparity::report {

struct StageResult {
  std::string stage;
  std::string status;  // passed, failed or unchecked
  std::string reason;  // why it is unchecked
};

// In the judge's order. Empty for a run that was never judged.
std::vector<StageResult> stages_of(const diagnose::Judgement& judgement);

}  // namespace gradparity::report
