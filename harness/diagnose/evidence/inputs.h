// The batch: whose rows are whose, and the inputs that have none.
#pragma once

#include "harness/diagnose/evidence/evidence.h"

namespace gradparity::diagnose::evidence {

RowMatches match_all_rows(const Evidence& so_far);
Comparisons compare_fixed_inputs(const Evidence& so_far);

}  // namespace gradparity::diagnose::evidence
