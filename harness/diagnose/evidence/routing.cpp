#include "harness/diagnose/evidence/routing.h"

#include <algorithm>

namespace gradparity::diagnose::evidence {

RoutingEvidence audit_routing(const Step& reference, const NoiseModel& model) {
  RoutingEvidence found{.bound = model.tie()};
  for (const capture::Record& record : reference.records()) {
    if (reference.leader(record.rank, reference.axes(Role::tensor)) != record.rank) continue;
    for (const capture::Flips& flips : record.routing) {
      const auto known = std::ranges::find(found.routers, flips.module, &capture::Flips::module);
      if (known == found.routers.end()) {
        found.routers.push_back(flips);
        continue;
      }
      const Index tokens = known->tokens + flips.tokens, count = known->count + flips.count;
      if (flips.gap > known->gap) *known = flips;
      std::tie(known->tokens, known->count) = std::pair(tokens, count);
    }
  }
  return found;
}

}  // namespace gradparity::diagnose::evidence
