// The parts of a Llama, for the families that hold one.
#pragma once

#include <optional>
#include <set>
#include <string>

#include "reference/checkpoint.h"
#include "reference/context.h"
#include "reference/families/families.h"
#include "reference/model.h"

namespace gradparity::reference {

struct LlamaNames {
  std::string embed = "embed", layers = "layers", norm = "norm", head = "head";
  std::string attn_norm = "attn_norm", attn = "attn", q = "wq", k = "wk", v = "wv", o = "wo";
  std::string mlp_norm = "mlp_norm", gate = "gate", up = "up", down = "down";
  std::string mlp = "mlp";

  static LlamaNames under(const std::string& module);
};

struct Llama {
  static constexpr const char* kFrequencies = "rotary.inv_freq";  // a buffer

  LlamaNames names;
  Index dim = 0, layers = 0, heads = 0, kv_heads = 0, head_dim = 0, ffn = 0, vocab = 0;
  bool qk_norm = false, tied = false, attention_bias = false, mlp_bias = false, causal = true;
  double attention_dropout = 0, residual_dropout = 0, eps = 1e-5, theta = 10000;
  std::optional<Index> padding;  // the token whose embedding gets no gradient
  Index experts = 0, top_k = 0;  // with experts, each feed-forward layer is a mixture
  double aux_loss = 0;           // the weight of its balancing loss
  Mixture mixture;
  Index expert_ffn = 0;             // where it differs from `ffn`
  std::set<Index> dense_layers;     // that have no experts, though others do
  std::optional<bool> output_bias;  // of attention, where it differs from the projections'
  Shape windows;                    // by layer, as in Attention; empty for none

  // Reads a scenario's options, and lets `extra` keys pass.
  static Llama read(const Value& model, const Strings& extra, Blueprint& blueprint);

  void describe_stack(Blueprint& blueprint) const;  // the layers and the last norm
  void describe(Blueprint& blueprint) const;        // the whole language model

  Tensor frequencies() const;
  Tensor embed(Context& context, const Tensor& ids) const;
  Tensor stack(Context& context, Tensor x, Index sequence) const;
  Tensor loss(Context& context, const Tensor& embedded, const Tensor& labels) const;

  // The whole language model, as a chain that a pipeline can cut.
  Tensor chain(Context& context, const Tensor& ids, const Tensor& labels) const;

 private:
  bool is_mixture(Index layer) const { return experts > 0 && !dense_layers.contains(layer); }
  void describe_feed_forward(Blueprint& blueprint, const std::string& name, std::optional<Index> expert) const;
  Tensors block(Context& context, Index layer, const Tensors& inputs, Index sequence) const;  // the second is a tally
  Tensor swiglu(Context& context, const std::string& name, const Tensor& x) const;
  Tensor attention(Context& context, Index layer, const std::string& name, const Tensor& x) const;
  Tensors feed_forward(Context& context, Index layer, const std::string& name, const Tensor& x) const;
};

// Hugging Face's configs of the models that are a Llama but for some options.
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
