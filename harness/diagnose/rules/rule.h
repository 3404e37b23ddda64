// A rule reads the evidence, and either names its cause or stays silent. A row of decision/order.cpp says when it is
// asked. rules/NAME.cpp defines one that compares with the reference:
//
//     Answer NAME(const Question& asked);
//
// The build finds and declares it. Those in rules/balance and rules/own need no reference, and their folders declare
// them.
#pragma once

#include "harness/diagnose/evidence/evidence.h"
#include "harness/diagnose/rules/shared/wording.h"

namespace gradparity::diagnose::rules {

struct Question {
  const Evidence& evidence;
  Stage stage;
  const Selection& tensors;    // all of the stage's comparisons that count
  const Selection& suspects;   // those that the rule is to explain
  const Accounts& unbalanced;  // in the stage `balance`, the gradients that it is to explain, the largest first
  const Replicas& replicas;

  const Step& step() const { return evidence.candidate(); }
  const Step* previous() const { return evidence.history.previous.get(); }  // may be null
  const Balance& balance() const { return evidence.balance; }
};

using Answer = std::optional<Finding>;
using Rule = Answer (*)(const Question&);

}  // namespace gradparity::diagnose::rules
