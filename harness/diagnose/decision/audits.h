// What the recorder found beside the tensors: in the pins, in the collectives' handles, and in other state.
#pragma once

#include "harness/capture/capture.h"
#include "harness/diagnose/overrides.h"

namespace gradparity::diagnose::decision {

// As "audit/rng", for --ignore.
std::string key_of_audit(const capture::Audit& audit);

// These may be ignored before any reference has run, and whether or not it finds something.
std::set<std::string> keys_of_pin_audits();

// Adds the warnings and the findings of the candidate, and of a reference that was made for it, which may be null.
void add_audits(const capture::Capture& candidate, const capture::Capture* reference, const Overrides& overrides,
                Judgement& judgement);

}  // namespace gradparity::diagnose::decision
