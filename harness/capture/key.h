// The kinds of key. "grad/head.weight" is of the kind `grad`, and has the name "head.weight".
#pragma once

#include <string>
#include <string_view>

#include "harness/core/enums.h"

namespace gradparity::capture {

// `local_grad` is an input's gradient as one rank has it, which may be a shard or a term of a sum. The judge reads no
// `argument`, which is for a replay. `other` is not of this format, or the key under which a clip logs its norm.
GRADPARITY_ENUM(Kind, param, buffer, state, input, activation, loss, tokens, microbatch_loss, microbatch_tokens,
                activation_grad, input_grad, grad, grad_norm, clipped, updated, updated_buffer, local_grad, argument,
                other);

// Stands in a key where a module's name would, for the whole model.
constexpr std::string_view kWholeModel = "(model)";

// The kind of a key, or the kind that has this name.
inline Kind kind(std::string_view key) { return value_named<Kind>(key.substr(0, key.find('/'))).value_or(Kind::other); }
// "head.weight" of "grad/head.weight".
inline std::string name_in(std::string_view key) { return std::string(key.substr(key.find('/') + 1)); }

// The key of a kind that has no names, such as "loss"; for any other, the kind's own name.
inline std::string key_of(Kind kind) { return name_of(kind); }
inline std::string key_of(Kind kind, std::string_view name) { return key_of(kind).append("/").append(name); }

// The key of another kind with the same name: `sibling(Kind::param, "grad/w")` is "param/w".
inline std::string sibling(Kind kind, std::string_view key) { return key_of(kind, name_in(key)); }

// Whether tensors of this kind have the batch's rows.
constexpr bool has_rows(Kind kind) {
  return kind == Kind::input || kind == Kind::activation || kind == Kind::activation_grad || kind == Kind::input_grad ||
         kind == Kind::local_grad;
}

constexpr bool is_per_microbatch(Kind kind) { return kind == Kind::microbatch_loss || kind == Kind::microbatch_tokens; }

// Whether the kind is one key, with no name.
constexpr bool is_nameless(Kind kind) {
  return kind == Kind::loss || kind == Kind::tokens || kind == Kind::grad_norm || is_per_microbatch(kind);
}

// Whether the kind holds what is there before the step begins.
constexpr bool is_state(Kind kind) { return kind == Kind::param || kind == Kind::buffer || kind == Kind::state; }

// Whether an infinity can be a mask, and so no fault. In a gradient or a loss it is one.
constexpr bool may_be_masked(Kind kind) {
  return kind == Kind::input || kind == Kind::buffer || kind == Kind::updated_buffer || kind == Kind::activation;
}

}  // namespace gradparity::capture
