// Asks the rules as the table in order.cpp says, and says where in the model and the code a finding lies.
#pragma once

#include "harness/capture/step.h"
#include "harness/diagnose/decision/coverage.h"
#include "harness/diagnose/judgement.h"

namespace gradparity::diagnose::decision {

// The root cause first; none if nothing is wrong in the step.
std::vector<Finding> find_causes(const Evidence& evidence, const Coverage& coverage, Pairing pairing,
                                 const Replicas& replicas);

// Fills in what every finding has: its step and stage, the cause's help, and the collectives behind it.
Finding complete(Finding finding, const Step& step, Stage stage);

// Adds the pipeline stage that alone holds the finding's tensors, and the experts that they are.
void place_in_model(Finding& finding, const capture::Step& step);

// Adds the module's class and, as the first note, the line that does what the finding is about, if the capture has
// them.
void point_at_line(Finding& finding, const capture::Step& step);

}  // namespace gradparity::diagnose::decision
