// The forward and backward passes: modules' outputs and their gradients, with the ranks' samples put in the reference's
// order, and the routers' choices.
#pragma once

#include "harness/diagnose/evidence/comparison.h"
#include "harness/diagnose/evidence/rows.h"

namespace gradparity::diagnose::evidence {

struct Evidence;

struct Activations {
  Comparisons tensors;       // in the order in which the candidate produced them
  Index unfit = 0;           // keys whose parts do not make up the reference's shape
  bool in_order = false;     // the rows are known to be; if not, the comparisons are of a guess
  bool overwritten = false;  // the model's own output, which is then left out
  double factor = 1;  // on the reference's, where the backward pass is at another scale than the gradients end at
};

// `in_order` says that an earlier stage has shown the order of the rows.
Activations compare_activations(Stage stage, const Evidence& so_far, bool in_order);

// A run may divide its gradients at the end, where another divides its loss. If the backward pass begins with a factor
// that the weights' gradients do not have, this compares it anew at that factor.
void allow_for_late_scaling(Activations& backward, const Evidence& so_far);

// A model that computes its loss may leave the loss's gradient in the logits that it returns, as Liger's kernel does.
// That shows as an output that has nothing to do with the reference's, though all that follows from it agrees.
void leave_out_overwritten_output(Activations& forward, const Evidence& so_far);

// The flips of a reference that replayed the candidate's routing.
struct RoutingEvidence {
  std::vector<capture::Flips> routers;  // in the order in which they ran; empty if nothing was replayed
  double bound = 0;                     // of a gap that rounding explains
};

RoutingEvidence audit_routing(const Step& reference, const NoiseModel& model);

}  // namespace gradparity::diagnose::evidence
