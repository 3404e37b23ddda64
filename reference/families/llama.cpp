#include "reference/families/llama.h"

#include <numbers>

#include "reference/attention.h"
#include "reference/families/families.h"
#include "reference/mixture.h"

namespace gradparity::reference {

using scenario::Grouping;
using scenario::Scenario;

namespace {

void check_heads(const Llama& llama, const Value& kv_heads, const Value& head_dim) {
  require_divides(kv_heads, llama.kv_heads, "the number of heads", llama.heads);
  if (llama.head_dim % 2 == 0) return;
  head_dim.refuse(fmt::format("heads of {} features cannot be rotated in pairs; give an even size", llama.head_dim));
}

}  // namespace

LlamaNames LlamaNames::under(const std::string& module) {
  return {.embed = module + ".embed", .layers = module + ".layers", .norm = module + ".norm", .head = module + ".head"};
}

Llama Llama::read(const Value& model, const Strings& extra, Blueprint& blueprint) {
  Strings keys{"dim", "layers", "heads", "kv_heads", "head_dim", "ffn", "vocab", "qk_norm", "tied", "bias", "dropout"};
  keys.insert(keys.end(), extra.begin(), extra.end());
  Options options(model, keys, blueprint.options);
  Llama llama;
  llama.dim = options.size("dim", 64);
  llama.layers = options.layers("layers", 2);
  llama.heads = options.size("heads", 4);
  llama.kv_heads = options.size("kv_heads", llama.heads);
  if (!model["head_dim"]) require_divides(model["heads"], llama.heads, "model.dim", llama.dim);
  llama.head_dim = options.size("head_dim", llama.dim / llama.heads);
  // Left implicit where it can be, so that the resolved scenario still follows a change of dim or heads.
  if (!model["head_dim"]) blueprint.options.erase("head_dim");
  llama.ffn = options.size("ffn", 172);
  llama.vocab = options.size("vocab", 131, Options::kMostTokens);
  llama.qk_norm = options.flag("qk_norm", false);
  llama.tied = options.flag("tied", false);
  llama.attention_bias = llama.mlp_bias = options.flag("bias", false);
  llama.attention_dropout = llama.residual_dropout = options.dropout();
  check_heads(llama, model["kv_heads"], model["head_dim"]);
  blueprint.size_checks = {{"model.heads", llama.heads},
                           {"model.kv_heads", llama.kv_heads},
                           {"model.ffn", llama.ffn, false},
                           {"model.vocab", llama.vocab, false}};
  return llama;
}

// Experts have no bias, as in Mixtral.
void Llama::describe_feed_forward(Blueprint& blueprint, const std::string& name, std::optional<Index> expert) const {
  const bool bias = mlp_bias && !expert;
  blueprint.add_linear({.name = name + "." + names.gate, .in = dim, .out = ffn, .bias = bias, .expert = expert});
  blueprint.add_linear({.name = name + "." + names.up, .in = dim, .out = ffn, .bias = bias, .expert = expert});
  blueprint.add_linear({.name = name + "." + names.down, .in = ffn, .out = dim, .bias = bias, .expert = expert});
}

void Llama::describe_stack(Blueprint& blueprint) const {
  for (Index layer = 0; layer < layers; ++layer) {
    const std::string block = fmt::format("{}.{}", names.layers, layer);
    const std::string attn = block + "." + names.attn, mlp = block + ".mlp";
    const auto add_heads = [&](const std::string& name, Index count, Grouping grouping) {
      blueprint.add_linear({.name = attn + "." + name,
                            .in = dim,
                            .out = count * head_dim,
                            .bias = attention_bias,
                            .head_dim = head_dim,
                            .grouping = grouping});
    };
    blueprint.add_block(block);
    blueprint.add_norm(block + "." + names.attn_norm, dim, false);
    blueprint.add_module(attn, true);
    add_heads(names.q, heads, Grouping::head);
    add_heads(names.k, kv_heads, Grouping::head);
    add_heads(names.v, kv_heads, Grouping::neuron);
    if (qk_norm) {
      blueprint.add_norm(attn + ".q_norm", head_dim, false);
      blueprint.add_norm(attn + ".k_norm", head_dim, false);
    }
    blueprint.add_linear({attn + "." + names.o, heads * head_dim, dim, attention_bias});
    blueprint.add_norm(block + "." + names.mlp_norm, dim, false);
    blueprint.add_module(mlp, true);
    if (experts == 0) describe_feed_forward(blueprint, mlp, std::nullopt);
    if (experts > 0) blueprint.add_linear({.name = mlp + ".router", .in = dim, .out = experts, .routes = true});
    for (Index expert = 0; expert < experts; ++expert)
      describe_feed_forward(blueprint, fmt::format("{}.experts.{}", mlp, expert), expert);
  }
  blueprint.add_norm(names.norm, dim, false, true);

  const std::string attn = names.layers + ".*." + names.attn, mlp = names.layers + ".*.mlp";
  const std::string linears = experts == 0 ? mlp : mlp + ".experts.*";
  blueprint.plan.insert(blueprint.plan.end(), {{attn, Style::region},
                                               {attn + "." + names.q, Style::column},
                                               {attn + "." + names.k, Style::column},
                                               {attn + "." + names.v, Style::column},
                                               {attn + "." + names.o, Style::row},
                                               {mlp, Style::region},
                                               {linears + "." + names.gate, Style::column},
                                               {linears + "." + names.up, Style::column},
                                               {linears + "." + names.down, Style::row}});
}

void Llama::describe(Blueprint& blueprint) const {
  blueprint.buffers.push_back({kFrequencies, {head_dim / 2}});
  blueprint.add_embedding(names.embed, vocab, dim, tied);
  describe_stack(blueprint);
  blueprint.add_head(names.head, names.embed);
  blueprint.plan.insert(blueprint.plan.end(), {{names.embed, Style::vocabulary}, {names.head, Style::vocabulary}});
  blueprint.sequence_parallel = true;
  blueprint.experts = experts;
}

Tensor Llama::frequencies() const {
  return at::pow(theta, at::arange(0, head_dim, 2, at::kFloat) / head_dim).reciprocal();
}

Tensor Llama::embed(Context& context, const Tensor& ids) const {
  const Tensor x = context.embedding(names.embed, ids);
  return padding ? at::where((context.split_sequence(ids) == *padding).unsqueeze(-1), x.detach(), x) : x;
}

Tensor Llama::attention(Context& context, const std::string& name, const Tensor& x) const {
  return context.module(name, x, [this, &context, name](const Tensor& input) {
    const auto project = [&](const std::string& part) {
      return split_heads(context.linear(name + "." + part, input), head_dim);
    };
    Tensor q = project(names.q), k = project(names.k);
    const Tensor v = project(names.v), angles = context.buffer(kFrequencies);
    if (qk_norm) {
      q = context.rms_norm(name + ".q_norm", q, eps);
      k = context.rms_norm(name + ".k_norm", k, eps);
    }
    q = rotate(context, q, angles);
    k = rotate(context, k, angles);
    const Attention settings{.heads = heads, .causal = causal, .dropout = attention_dropout};
    return context.linear(name + "." + names.o, attend(context, name + ".weights", settings, q, k, v));
  });
}

Tensor Llama::swiglu(Context& context, const std::string& name, const Tensor& x) const {
  const Tensor gate = at::silu(context.linear(name + "." + names.gate, x));
  return context.linear(name + "." + names.down, gate * context.linear(name + "." + names.up, x));
}

Tensors Llama::feed_forward(Context& context, const std::string& name, const Tensor& x) const {
  return context.module(name, Tensors{x}, [this, &context, name](const Tensors& inputs) {
    if (experts == 0) return Tensors{swiglu(context, name, inputs[0])};
    return mix(context, name, inputs[0], top_k, [&](Index expert, const Tensor& tokens) {
      return swiglu(context, fmt::format("{}.experts.{}", name, expert), tokens);
    });
  });
}

Tensors Llama::block(Context& context, Index layer, const Tensors& inputs, Index sequence) const {
  const std::string name = fmt::format("{}.{}", names.layers, layer);
  return context.module(name, inputs, [this, &context, name, sequence](const Tensors& given) {
    const std::string attn = name + "." + names.attn, mlp = name + ".mlp";
    const Tensor mixed = attention(context, attn, context.rms_norm(name + "." + names.attn_norm, given[0], eps));
    const Tensor h = given[0] + context.dropout(attn, mixed, residual_dropout, {.total = sequence});
    Tensors fed = feed_forward(context, mlp, context.rms_norm(name + "." + names.mlp_norm, h, eps));
    fed[0] = h + context.dropout(mlp, fed[0], residual_dropout, {.total = sequence});
    if (given.size() > 1) fed[1] = fed[1] + given[1];
    return fed;
  });
}

Tensor Llama::stack(Context& context, Tensor x, Index sequence) const {
  for (Index layer = 0; layer < layers; ++layer) x = block(context, layer, {x}, sequence)[0];
  return context.rms_norm(names.norm, x, eps);
}

Tensor Llama::chain(Context& context, const Tensor& ids, const Tensor& labels) const {
  const Index sequence = labels.size(1);
  const auto last = [&](const Tensors& passed) {
    const std::string weight = (tied ? names.embed : names.head) + ".weight";
    const Tensor sum = context.lm_loss(names.head, weight, context.rms_norm(names.norm, passed[0], eps), labels);
    return aux_loss == 0 ? sum : sum + balancing_loss(context, passed[1], layers, sequence) * aux_loss;
  };
  return context.pipeline({[&] { return Tensors{embed(context, ids)}; },
                           [&](Index layer, const Tensors& passed) { return block(context, layer, passed, sequence); },
                           last});
}

Tensor Llama::loss(Context& context, const Tensor& embedded, const Tensor& labels) const {
  const std::string weight = (tied ? names.embed : names.head) + ".weight";
  return context.lm_loss(names.head, weight, stack(context, embedded, labels.size(1)), labels);
}

namespace {

// Llama 3.1 slows the long wavelengths by `factor`, keeps the short ones, and blends those between.
Tensor scale_as_llama3(const Tensor& frequencies, const Value& rope, double factor) {
  const double low = rope["low_freq_factor"].number(1e-6, 1e6);
  const double high = rope["high_freq_factor"].number(low + 1e-6, 1e7);
  const Index trained = rope["original_max_position_embeddings"].integer(1);
  const Tensor turns = frequencies * (trained / (2 * std::numbers::pi));
  return at::lerp(frequencies / factor, frequencies, ((turns - low) / (high - low)).clamp(0, 1));
}

// transformers 4 has rope_theta and rope_scaling; 5 has rope_parameters.
Tensor read_frequencies(const Value& config, Llama& llama) {
  const Value rope = config["rope_scaling"] ? config["rope_scaling"] : config["rope_parameters"];
  llama.theta = rope["rope_theta"].number_or(config["rope_theta"].number_or(10000, 1, 1e30), 1, 1e30);
  const Value named = rope["rope_type"] ? rope["rope_type"] : rope["type"];
  const std::string type = named.string_or("default");
  Strings keys{"rope_type", "type", "rope_theta"};
  if (type == "default") {
    rope.allow(keys);
    return llama.frequencies();
  }
  if (type != "linear" && type != "llama3") {
    named.refuse(fmt::format("\"{}\" is not implemented; use a checkpoint with default, linear or llama3 scaling",
                             type.substr(0, 60)));
  }
  keys.insert(keys.end(), {"factor", "original_max_position_embeddings"});
  if (type == "llama3") keys.insert(keys.end(), {"low_freq_factor", "high_freq_factor"});
  rope.allow(keys);
  const double factor = rope["factor"].number(1e-6, 1e6);
  return type == "linear" ? llama.frequencies() / factor : scale_as_llama3(llama.frequencies(), rope, factor);
}

void read_experts(const Value& model, Llama& llama, Blueprint& blueprint) {
  constexpr Index kMostExperts = 1024;
  if (!model["experts"]) {
    for (const char* key : {"top_k", "aux_loss"}) {
      if (model[key]) model[key].refuse("only a model with experts has it; give model.experts, or remove it");
    }
    return;
  }
  Options options(model, model.keys(), blueprint.options);
  llama.experts = options.size("experts", 0, kMostExperts);
  llama.top_k = options.size("top_k", std::min<Index>(2, llama.experts), llama.experts);
  llama.aux_loss = options.number("aux_loss", 0.02, 0, 100);
}

class LlamaModel final : public Loadable {
 public:
  LlamaModel(const Value& model, const Scenario& scenario)
      : Loadable(scenario),
        llama_(Llama::read(model, {"unused", "experts", "top_k", "aux_loss"}, blueprint_)),
        frequencies_(llama_.frequencies()) {
    vocab_ = llama_.vocab;
    read_experts(model, llama_, blueprint_);
    describe();
    const bool unused = blueprint_.options["unused"] = model["unused"].boolean_or(false);
    if (unused) blueprint_.add({.name = "unused.weight", .shape = {llama_.dim}});
  }

  LlamaModel(Checkpoint checkpoint, const Value& model, const Scenario& scenario) : Loadable(scenario) {
    checkpoint_ = std::move(checkpoint);
    checkpoint_->allow({"hidden_size",
                        "num_hidden_layers",
                        "num_attention_heads",
                        "num_key_value_heads",
                        "head_dim",
                        "intermediate_size",
                        "vocab_size",
                        "tie_word_embeddings",
                        "attention_bias",
                        "mlp_bias",
                        "attention_dropout",
                        "rms_norm_eps",
                        "hidden_act",
                        "rope_theta",
                        "rope_scaling",
                        "rope_parameters",
                        "rope_interleaved",
                        "max_position_embeddings",
                        "max_sequence_length",
                        "pretraining_tp",
                        "is_llama_config"});
    checkpoint_->require("hidden_act", "silu");
    checkpoint_->require("rope_interleaved", false);
    const Value config = checkpoint_->config();
    llama_.names = {.embed = "model.embed_tokens",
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
    llama_.dim = config["hidden_size"].integer(1, Options::kMostSize);
    llama_.layers = config["num_hidden_layers"].integer(1, Options::kMostLayers);
    llama_.heads = config["num_attention_heads"].integer(1, llama_.dim);
    llama_.kv_heads = config["num_key_value_heads"].integer_or(llama_.heads, 1, llama_.heads);
    llama_.head_dim = config["head_dim"].integer_or(llama_.dim / llama_.heads, 1, Options::kMostSize);
    llama_.ffn = config["intermediate_size"].integer(1, Options::kMostSize);
    llama_.vocab = vocab_ = config["vocab_size"].integer(1, Options::kMostTokens);
    llama_.tied = config["tie_word_embeddings"].boolean_or(false);
    llama_.attention_bias = config["attention_bias"].boolean_or(false);
    llama_.mlp_bias = config["mlp_bias"].boolean_or(false);
    llama_.attention_dropout = checkpoint_dropout(model, "attention_dropout", 0);
    llama_.eps = config["rms_norm_eps"].number_or(1e-6, 0, 1);
    if (const Value pad = config["pad_token_id"]) llama_.padding = (pad.integer(-vocab_, vocab_ - 1) + vocab_) % vocab_;
    check_heads(llama_, config["num_key_value_heads"], config["head_dim"]);
    frequencies_ = read_frequencies(config, llama_);
    describe();
    blueprint_.size_checks = {{"the checkpoint's num_attention_heads", llama_.heads},
                              {"the checkpoint's num_key_value_heads", llama_.kv_heads},
                              {"the checkpoint's intermediate_size", llama_.ffn, false},
                              {"the checkpoint's vocab_size", llama_.vocab, false}};
    checkpoint_->bind(blueprint_, "model.", {"*rotary_emb.inv_freq"});
  }

  Tensor initial(const std::string& name) const override {
    return name == Llama::kFrequencies ? frequencies_.clone() : Loadable::initial(name);
  }

  Tensor forward(Context& context, const Batch& batch) const override {
    return llama_.chain(context, batch.at("input_ids"), batch.at("labels"));
  }

 private:
  void describe() {
    llama_.describe(blueprint_);
    blueprint_.pipelined = blueprint_.context_parallel = true;
  }

  Llama llama_;
  Tensor frequencies_;
};

}  // namespace

std::unique_ptr<Model> make_llama(const Value& model, const Scenario& scenario) {
  return std::make_unique<LlamaModel>(model, scenario);
}

std::unique_ptr<Model> load_llama(Checkpoint checkpoint, const Value& model, const Scenario& scenario) {
  return std::make_unique<LlamaModel>(std::move(checkpoint), model, scenario);
}

}  // namespace gradparity::reference
