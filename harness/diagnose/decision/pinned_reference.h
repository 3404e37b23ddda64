// The verdict where the reference was made for the candidate, from the same command, and given its weights and data.
#pragma once

#include "harness/capture/capture.h"
#include "harness/diagnose/judgement.h"

namespace gradparity::diagnose::decision {

// Whether such a reference could add to a run's own judgement. It cannot where the run is wrong in what it would be
// given, or cannot be read.
bool wants_reference(const Judgement& alone);

// Without a reference that counts, only a failure stands.
Judgement without_reference(Judgement alone, const NoVerdict& why);

// With any caveat in the reference's headers, the runs may differ though the candidate is right.
Judgement with_pinned_reference(Judgement alone, Judgement compared, const capture::Capture& reference,
                                const capture::Capture& candidate);

// The same where the candidate was given the pins of a stored baseline.
Judgement with_baseline(Judgement alone, Judgement compared, const capture::Capture& candidate);

}  // namespace gradparity::diagnose::decision
