// The flips of a reference that replayed the candidate's routing.
#pragma once

#include "harness/diagnose/evidence/comparison.h"

namespace gradparity::diagnose::evidence {

struct RoutingEvidence {
  std::vector<capture::Flips> routers;  // in the order in which they ran; empty if nothing was replayed
  double bound = 0;                     // of a gap that rounding explains
};

RoutingEvidence audit_routing(const Step& reference, const NoiseModel& model);

}  // namespace gradparity::diagnose::evidence
