// Ranks that hold different parts of a model, as stages and experts are, each declare their own part alone.
#pragma once

#include "harness/capture/record.h"

namespace gradparity::capture {

// Whether the two lie apart on an axis that splits the model.
bool hold_other_parts(const Record& a, const Record& b);

// Gives every record the precision and the clips of the whole model.
void join_parts(std::vector<Record>& records);

}  // namespace gradparity::capture
