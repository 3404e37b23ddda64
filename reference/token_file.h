// The file of token ids that a scenario's data names.
#pragma once

#include "harness/scenario/scenario.h"
#include "reference/tensor.h"

namespace gradparity::reference {

struct TokenRows {
  Tensor rows;       // [steps, batch, sequence + 1]: each row has the label of its last position too
  Path file;         // where it was found
  std::string note;  // for the report, if any
};

// The file is JSON: a list of ids, a list of such lists, which are joined, or an object with either as "input_ids".
// Rows follow each other, and overlap where the file is too short for that. Throws InputError.
TokenRows read_token_rows(const scenario::Scenario& scenario, Index vocab);

}  // namespace gradparity::reference
