// What the ranks' traces of collectives show.
#pragma once

#include "harness/capture/step.h"
#include "harness/diagnose/judgement.h"

namespace gradparity::diagnose {

// Whether the call sums or averages over more than one rank, in a phase in which gradients are reduced.
bool reduces_gradients(const Collective& call, const Mesh& mesh);

// The gradients that a call carried, as capture keys.
Strings gradient_keys(const Collective& call, const capture::Step& step);

// Gradients that a rank reduced twice over one axis in one microbatch.
struct Twice {
  std::string axis;
  Strings keys;
  bool certain = true;  // false if the trace gives no microbatch, or one of the calls does not name the gradients
};
std::optional<Twice> reduced_twice(const capture::Step& step);

// The calls that carried a key, with the ranks that made each.
std::vector<Witness> witnesses_of(const capture::Step& step, const std::string& key);

// Adds a call to a list in which ranks that made the same call share a line.
void add_witness(std::vector<Witness>& witnesses, int rank, Collective call);

}  // namespace gradparity::diagnose
