// Modules' outputs, or their gradients, with the ranks' rows put in the reference's order.
#pragma once

#include "harness/diagnose/evidence/rows.h"

namespace gradparity::diagnose::evidence {

struct Evidence;

struct Activations {
  Comparisons tensors;    // in the order in which the candidate produced them
  Index unfit = 0;        // keys whose parts do not make up the reference's shape
  bool in_order = false;  // the rows are known to be; if not, the comparisons are of a guess
  double factor = 1;      // on the reference's, where the backward pass is at another scale than the gradients end at
};

// `in_order` says that an earlier stage has shown the order of the rows.
Activations compare_activations(Stage stage, const Evidence& so_far, bool in_order);

// A run may divide its gradients at the end, where another divides its loss. If the backward pass begins with a factor
// that the weights' gradients do not have, this compares it anew at that factor.
void allow_for_late_scaling(Activations& backward, const Evidence& so_far);

}  // namespace gradparity::diagnose::evidence
