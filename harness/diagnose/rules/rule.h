// A rule reads the evidence, and either names its cause or stays silent. rules/NAME.cpp defines
//
//     Answer NAME(const Question& asked);
//
// The build finds and declares it, and a row of decision/order.cpp says when it is asked.
#pragma once

#include "harness/diagnose/evidence/evidence.h"
#include "harness/diagnose/rules/shared/wording.h"

namespace gradparity::diagnose::rules {

struct Question {
  const Evidence& evidence;
  Stage stage;
  const Selection& tensors;   // all of the stage's that count
  const Selection& suspects;  // those that the rule is to explain
};

using Answer = std::optional<Finding>;
using Rule = Answer (*)(const Question&);

}  // namespace gradparity::diagnose::rules
