// Whether the tensors that one run had are there in another, which loaded them from a checkpoint.
#pragma once

#include "harness/diagnose/evidence/comparison.h"
#include "harness/diagnose/judgement.h"

namespace gradparity::diagnose::evidence {

struct Restored {
  std::vector<TensorResult> results;
  std::vector<std::pair<std::string, std::string>> lost;  // each key, and what has become of it
};

// For the keys of `before` that begin so. A copy loses nothing, so only a sketch's own resolution is allowed for.
Restored compare_restored(const Step& before, const Step& after, std::string_view prefix, const Overrides& overrides);

// False where the ranks each have their own values of the key.
bool is_alike_on_all_ranks(const Step& step, const std::string& key);

}  // namespace gradparity::diagnose::evidence
