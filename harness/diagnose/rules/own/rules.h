// The rules that find a run contradicting its own records.
#pragma once

#include "harness/diagnose/rules/rule.h"

namespace gradparity::diagnose::rules::own {

Answer non_finite(const Question& asked);
Answer disagreeing_replicas(const Question& asked);
Answer same_batches(const Question& asked);  // on different data ranks
Answer reduced_twice(const Question& asked);
Answer wrong_clip(const Question& asked);
Answer unmoved_weights(const Question& asked);   // that have a gradient
Answer diverging_update(const Question& asked);  // of replicas with the same gradients

// What the first two would say of other tensors, or of the reference's.
std::vector<Finding> findings_for(const Anomalies& anomalies, const Step& step);

}  // namespace gradparity::diagnose::rules::own
