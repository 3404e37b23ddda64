// Hugging Face's configs of the models that are a Llama but for some options.
#pragma once

#include "reference/checkpoint.h"
#include "reference/families/llama.h"

namespace gradparity::reference {

constexpr Index kMostExperts = 1024;

// Their values of "model_type".
Strings llama_types();

// The first `layers` of the model, under the names of its published files. Dropout is left to the caller. Throws
// InputError for any option that is not implemented.
Llama read_config(const Checkpoint& checkpoint, Index layers);

// The rotary frequencies, with the config's scaling. Sets `llama.theta`, which holds the default.
Tensor read_frequencies(const Value& config, Llama& llama);

// Refuses heads that cannot share keys evenly, or be rotated.
void check_heads(const Llama& llama, const Value& kv_heads, const Value& head_dim);

}  // namespace gradparity::reference
