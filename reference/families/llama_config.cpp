#include <algorithm>
#include <numbers>

#include "harness/core/error.h"
#include "reference/families/llama.h"

namespace gradparity::reference {
namespace {

enum class Sliding : std::uint8_t {
  never,
  always,    // in every layer, unless the window is null
  switched,  // likewise, if use_sliding_window says so
  by_layer,  // if switched on, in the layers that layer_types or max_window_layers name
};

// What transformers' class for a model type does and assumes.
struct Variant {
  std::string type;
  Strings options;  // beside those that all have
  Sliding sliding = Sliding::never;
  bool qk_norm = false;
  Json defaults = Json::object();  // of options that are left out, where they are not a Llama's
};

const std::vector<Variant>& variants() {
  static const std::vector<Variant> kVariants{
      {"llama",
       {"attention_bias", "mlp_bias", "rope_interleaved", "max_sequence_length", "pretraining_tp", "is_llama_config"}},
      {"qwen2",
       {"*sliding_window", "max_window_layers", "layer_types", "use_mrope"},
       Sliding::by_layer,
       false,
       {{"num_key_value_heads", 32}, {"sliding_window", 4096}}},
      {"qwen3",
       {"attention_bias", "*sliding_window", "max_window_layers", "layer_types"},
       Sliding::by_layer,
       true,
       {{"num_key_value_heads", 32}, {"sliding_window", 4096}, {"head_dim", 128}}},
      {"mistral", {"sliding_window"}, Sliding::always, false, {{"num_key_value_heads", 8}, {"sliding_window", 4096}}},
      {"mixtral",
       {"sliding_window", "num_experts", "num_local_experts", "num_experts_per_tok", "router_aux_loss_coef",
        "router_jitter_noise"},
       Sliding::always,
       false,
       {{"num_key_value_heads", 8},
        {"rms_norm_eps", 1e-5},
        {"num_local_experts", 8},
        {"num_experts_per_tok", 2},
        {"norm_topk_prob", true}}},
      {"qwen3_moe",
       {"attention_bias", "*sliding_window", "max_window_layers", "num_experts", "num_local_experts",
        "num_experts_per_tok", "router_aux_loss_coef", "norm_topk_prob", "moe_intermediate_size", "decoder_sparse_step",
        "mlp_only_layers"},
       Sliding::switched,
       true,
       {{"num_key_value_heads", 4},
        {"sliding_window", 4096},
        {"num_local_experts", 128},
        {"num_experts_per_tok", 8},
        {"moe_intermediate_size", 768}}}};
  return kVariants;
}

void check_options(const Checkpoint& checkpoint, const Variant& variant) {
  Strings known{"hidden_size",
                "num_hidden_layers",
                "num_attention_heads",
                "num_key_value_heads",
                "head_dim",
                "intermediate_size",
                "vocab_size",
                "tie_word_embeddings",
                "attention_dropout",
                "rms_norm_eps",
                "hidden_act",
                "rope_theta",
                "rope_scaling",
                "rope_parameters",
                "max_position_embeddings"};
  known.insert(known.end(), variant.options.begin(), variant.options.end());
  checkpoint.allow(known);
  checkpoint.require("hidden_act", "silu");
  checkpoint.require("rope_interleaved", false);
  checkpoint.require("use_mrope", false);
  checkpoint.require("router_jitter_noise", 0);
}

LlamaNames published_names() {
  return {.embed = "model.embed_tokens",
          .layers = "model.layers",
          .norm = "model.norm",
          .head = "lm_head",
          .attn_norm = "input_layernorm",
          .attn = "self_attn",
          .q = "q_proj",
          .k = "k_proj",
          .v = "v_proj",
          .o = "o_proj",
          .mlp_norm = "post_attention_layernorm",
          .gate = "gate_proj",
          .up = "up_proj",
          .down = "down_proj"};
}

Shape read_windows(const Value& config, Sliding sliding, Index layers) {
  const bool on = sliding == Sliding::always || config["use_sliding_window"].boolean_or(false);
  Shape windows(layers, on ? config["sliding_window"].integer_or(0, 1, Value::kLargest) : 0);
  if (sliding != Sliding::by_layer) return windows;
  const Value listed = config["layer_types"];
  const std::vector<Value> types = listed.items();
  if (listed && std::ssize(types) < layers) listed.refuse("it lacks some layers; give one entry for each");
  const Index first = config["max_window_layers"].integer_or(28, 0, Value::kLargest);
  for (Index layer = 0; layer < layers; ++layer) {
    const bool slides =
        listed ? types[layer].choice({"full_attention", "sliding_attention"}) != "full_attention" : layer >= first;
    if (listed && slides && windows[layer] == 0)
      types[layer].refuse("it has no window; set use_sliding_window and sliding_window");
    if (!slides) windows[layer] = 0;
  }
  return windows;
}

void read_mixtures(const Value& config, Llama& llama) {
  const Index experts =
      config[config["num_experts"] ? "num_experts" : "num_local_experts"].integer_or(0, 0, kMostExperts);
  if (experts == 0) return;
  const Index period = config["decoder_sparse_step"].integer_or(1, 1, Value::kLargest);
  std::set<Index> listed, dense;
  for (const Value& layer : config["mlp_only_layers"].items()) listed.insert(layer.integer(0));
  for (Index layer = 0; layer < llama.layers; ++layer) {
    if (listed.contains(layer) || (layer + 1) % period != 0) dense.insert(layer);
  }
  if (std::ssize(dense) == llama.layers) return;
  llama.experts = experts;
  llama.dense_layers = std::move(dense);
  llama.top_k = config["num_experts_per_tok"].integer(1, experts);
  llama.expert_ffn = config["moe_intermediate_size"].integer_or(0, 1, Options::kMostSize);
  llama.mixture = {.router = "gate", .normalised = config["norm_topk_prob"].boolean_or(false)};
  if (config["output_router_logits"].boolean_or(false))
    llama.aux_loss = config["router_aux_loss_coef"].number_or(0.001, 0, 100);
}

// Llama 3.1 slows the long wavelengths by `factor`, keeps the short ones, and blends those between.
Tensor scale_as_llama3(const Tensor& frequencies, const Value& rope, double factor) {
  const double low = rope["low_freq_factor"].number(1e-6, 1e6);
  const double high = rope["high_freq_factor"].number(low + 1e-6, 1e7);
  const Index trained = rope["original_max_position_embeddings"].integer(1);
  const Tensor turns = frequencies * (trained / (2 * std::numbers::pi));
  return at::lerp(frequencies / factor, frequencies, ((turns - low) / (high - low)).clamp(0, 1));
}

}  // namespace

Strings llama_types() {
  Strings types;
  for (const Variant& variant : variants()) types.push_back(variant.type);
  return types;
}

Llama read_config(const Checkpoint& checkpoint, Index layers) {
  const std::string type = checkpoint.config()["model_type"].choice(llama_types());
  const Variant& variant = *std::ranges::find(variants(), type, &Variant::type);
  check_options(checkpoint, variant);
  // A null is no omission: it turns a sliding window off.
  Json filled = variant.defaults;
  filled.update(checkpoint.config().json());
  const Value config(filled, checkpoint.config().where());

  Llama llama{.names = published_names(), .layers = layers, .qk_norm = variant.qk_norm};
  llama.dim = config["hidden_size"].integer(1, Options::kMostSize);
  llama.heads = config["num_attention_heads"].integer(1, llama.dim);
  llama.kv_heads = config["num_key_value_heads"].integer_or(llama.heads, 1, llama.heads);
  llama.head_dim = config["head_dim"].integer_or(llama.dim / llama.heads, 1, Options::kMostSize);
  llama.ffn = config["intermediate_size"].integer(1, Options::kMostSize);
  llama.vocab = config["vocab_size"].integer(1, Options::kMostTokens);
  llama.tied = config["tie_word_embeddings"].boolean_or(false);
  llama.attention_bias = config["attention_bias"].boolean_or(false);
  llama.mlp_bias = config["mlp_bias"].boolean_or(false);
  llama.eps = config["rms_norm_eps"].number_or(1e-6, 0, 1);
  if (const Value pad = config["pad_token_id"])
    llama.padding = (pad.integer(-llama.vocab, llama.vocab - 1) + llama.vocab) % llama.vocab;
  llama.windows = read_windows(config, variant.sliding, layers);
  check_heads(llama, config["num_key_value_heads"], config["head_dim"]);
  read_mixtures(config, llama);
  if (type == "qwen2") std::tie(llama.attention_bias, llama.output_bias) = std::pair(true, false);
  if (type == "mixtral") {
    llama.theta = 1e6;
    llama.names.mlp = "block_sparse_moe";
    std::tie(llama.names.gate, llama.names.up, llama.names.down) = std::tuple("w1", "w3", "w2");
  }
  return llama;
}

// transformers 4 has rope_theta and rope_scaling; 5 has rope_parameters.
Tensor read_frequencies(const Value& config, Llama& llama) {
  const Value rope = config["rope_scaling"] ? config["rope_scaling"] : config["rope_parameters"];
  llama.theta = rope["rope_theta"].number_or(config["rope_theta"].number_or(llama.theta, 1, 1e30), 1, 1e30);
  const Value named = rope["rope_type"] ? rope["rope_type"] : rope["type"];
  const std::string type = named.string_or("default");
  Strings keys{"rope_type", "type", "rope_theta"};
  if (type == "default") {
    rope.allow(keys);
    return llama.frequencies();
  }
  if (type != "linear" && type != "llama3") {
    named.refuse(fmt::format("\"{}\" is not implemented, only default, linear and llama3 scaling; for this model, {}",
                             type.substr(0, 60), kUseCheck));
  }
  keys.insert(keys.end(), {"factor", "original_max_position_embeddings"});
  if (type == "llama3") keys.insert(keys.end(), {"low_freq_factor", "high_freq_factor"});
  rope.allow(keys);
  const double factor = rope["factor"].number(1e-6, 1e6);
  return type == "linear" ? llama.frequencies() / factor : scale_as_llama3(llama.frequencies(), rope, factor);
}

void check_heads(const Llama& llama, const Value& kv_heads, const Value& head_dim) {
  require_divides(kv_heads, llama.kv_heads, "the number of heads", llama.heads);
  if (llama.head_dim % 2 == 0) return;
  head_dim.refuse(fmt::format("heads of {} features cannot be rotated in pairs; give an even size", llama.head_dim));
}

}  // namespace gradparity::reference
