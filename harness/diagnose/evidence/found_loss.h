// A loop may scale its gradients after the backward pass, as by its tokens. It then minimises so many times the number
// that it differentiated.
#pragma once

#include "harness/diagnose/evidence/balance.h"

namespace gradparity::diagnose::evidence {

// The factor that most gradients were given after the backward pass; 1 if the balance shows none.
double late_factor(const Balance& balance);

// Where the recorder found the loss, the step with that and the modules' gradients at the scale that the balance shows.
std::shared_ptr<const capture::Step> at_final_scale(const std::shared_ptr<const capture::Step>& step);

}  // namespace gradparity::diagnose::evidence
