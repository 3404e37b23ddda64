// Judges a job that went on from a checkpoint against the job that saved it, and went on without stopping.
#pragma once

#include <functional>

#include "harness/capture/capture.h"
#include "harness/diagnose/judgement.h"
#include "harness/diagnose/overrides.h"

namespace gradparity::diagnose {

// Whether `check --resume` recorded the two, and they have their own numbers for their steps.
bool resumes(const capture::Capture& second, const capture::Capture& first);

using CompareSteps = std::function<Judgement(const capture::Capture& reference, const capture::Capture& candidate)>;

// Finds the step from which the second goes on, and what did not come back. If all did, their steps are compared.
Judgement judge_resume(const capture::Capture& first, const capture::Capture& second, const Overrides& overrides,
                       const CompareSteps& compare);

}  // namespace gradparity::diagnose
