// The stages of a step, in the order in which the judge goes through them.
#pragma once

#include <array>

#include "harness/capture/key.h"
#include "harness/diagnose/judgement.h"

namespace gradparity::diagnose {

using capture::Kind;

// Those in which the candidate is held against the reference.
inline constexpr std::array kComparedStages{Stage::structure, Stage::state,    Stage::data,
                                            Stage::forward,   Stage::loss,     Stage::backward,
                                            Stage::gradients, Stage::clipping, Stage::update};

// As reports list them.
inline constexpr std::array kAllStages{Stage::structure, Stage::state,    Stage::data,    Stage::forward,
                                       Stage::loss,      Stage::backward, Stage::balance, Stage::gradients,
                                       Stage::clipping,  Stage::update};

// Why there is no verdict, if there is a reason.
using Doubt = std::optional<NoVerdict>;

// Whether the key of a result is that of a gradient's balance, as "balance/w".
inline bool is_balance_key(const std::string& key) { return key.starts_with(name_of(Stage::balance) + "/"); }

// Whether the stage's tensors come out of the model's own arithmetic.
constexpr bool is_computed(Stage stage) {
  return stage == Stage::forward || stage == Stage::backward || stage == Stage::gradients;
}

constexpr Stage stage_of(Kind kind) {
  switch (kind) {
    case Kind::input: return Stage::data;
    case Kind::activation: return Stage::forward;
    case Kind::loss:
    case Kind::tokens:
    case Kind::microbatch_loss:
    case Kind::microbatch_tokens: return Stage::loss;
    case Kind::activation_grad:
    case Kind::input_grad:
    case Kind::local_grad: return Stage::backward;
    case Kind::grad: return Stage::gradients;
    case Kind::grad_norm:
    case Kind::clipped:
    case Kind::other: return Stage::clipping;
    case Kind::updated:
    case Kind::updated_buffer: return Stage::update;
    default: return Stage::state;
  }
}

// Of a key in a judgement's results, which may be that of a balance.
inline Stage stage_of_result(const std::string& key) {
  return is_balance_key(key) ? Stage::balance : stage_of(capture::kind(key));
}

}  // namespace gradparity::diagnose
