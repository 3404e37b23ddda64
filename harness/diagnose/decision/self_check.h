// The checks that need no reference: `inspect` makes them all, and `diff` those that its own evidence leaves open.
#pragma once

#include "harness/diagnose/decision/coverage.h"
#include "harness/diagnose/evidence/balance.h"

namespace gradparity::diagnose::decision {

// One key of a step, with the data ranks' rows joined.
struct Held {
  std::string key;
  TensorPtr tensor;
  double norm = 0;
};

// Nothing if part of it is missing.
std::optional<Held> held_in(const Step& step, const std::string& key);

// The steps before and after may be null.
struct Neighbours {
  const Step *previous = nullptr, *next = nullptr;
};

// Every check of one step. The findings come in the order of their stages.
struct Alone {
  std::vector<Finding> findings;
  Balance balance;
  evidence::ClipAudit clipping;
  Coverage coverage;
};
Alone check_alone(const Step& step, const Neighbours& neighbours, const Overrides& overrides);

// What `inspect` finds in two runs that match. A fault in the candidate's weights or gradients is a finding. Other keys
// may differ between ranks by right, and the reference is not on trial, so the rest are notes.
struct Leftovers {
  std::vector<Finding> findings;
  Strings notes;
};
Leftovers check_leftovers(const Evidence& evidence, const Coverage& coverage);

// The same for a step of the candidate's that the reference lacks.
Leftovers check_uncompared(const Step& step, const Overrides& overrides);

}  // namespace gradparity::diagnose::decision
