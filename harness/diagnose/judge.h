// The judge: compares two captures, or one with itself, and names the cause of the earliest difference.
#pragma once

#include <vector>

#include "harness/capture/capture.h"
#include "harness/diagnose/judgement.h"

namespace gradparity::diagnose {

struct JudgeOptions {
  const capture::Capture* truth = nullptr;   // the reference in a higher precision: it makes the bounds measured
  const capture::Capture* repeat = nullptr;  // the reference once more: its distance widens the bounds
  std::vector<Override> overrides;           // the last that matches a key holds
};

// Throws InputError for an override that matches nothing, and for a truth or repeat that has nothing to compare.
Judgement judge(const capture::Capture& reference, const capture::Capture& candidate, const JudgeOptions& options = {});

// With no reference: the balance, the clip, and what the ranks' own records contradict.
Judgement judge(const capture::Capture& candidate, const std::vector<Override>& overrides = {});

}  // namespace gradparity::diagnose
