// What the recorder found beside the tensors: in the pins, in the collectives' handles, and in other state.
#pragma once

#include "harness/capture/capture.h"
#include "harness/diagnose/overrides.h"

namespace gradparity::diagnose::decision {

// As "audit/rng", for --ignore.
std::string key_of_audit(const capture::Audit& audit);

// All that a --bound or an --ignore may name. An audit of the pins is among them before any reference has run.
std::set<std::string> overridable_keys(const std::vector<const capture::Capture*>& captures);

// Adds the warnings and the findings of the candidate, and of a reference that was made for it, which may be null.
void add_audits(const capture::Capture& candidate, const capture::Capture* reference, const Overrides& overrides,
                Judgement& judgement);

}  // namespace gradparity::diagnose::decision
