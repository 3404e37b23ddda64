// Modules' outputs, or their gradients, with the ranks' rows put in the reference's order.
#pragma once

#include "harness/diagnose/evidence/rows.h"

namespace gradparity::diagnose::evidence {

struct Evidence;

struct Activations {
  Comparisons tensors;    // in the order in which the candidate produced them
  Index unfit = 0;        // keys whose parts do not make up the reference's shape
  bool in_order = false;  // the rows are known to be; if not, the comparisons are of a guess
};

// `in_order` says that an earlier stage has shown the order of the rows.
Activations compare_activations(Stage stage, const Evidence& so_far, bool in_order);

}  // namespace gradparity::diagnose::evidence
