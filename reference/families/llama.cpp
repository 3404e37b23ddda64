#include "reference/families/llama.h"

#include "reference/attention.h"

namespace gradparity::reference {

using scenario::Grouping;
using scenario::Scenario;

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
  const Index width = expert && expert_ffn > 0 ? expert_ffn : ffn;
  blueprint.add_linear({.name = name + "." + names.gate, .in = dim, .out = width, .bias = bias, .expert = expert});
  blueprint.add_linear({.name = name + "." + names.up, .in = dim, .out = width, .bias = bias, .expert = expert});
  blueprint.add_linear({.name = name + "." + names.down, .in = width, .out = dim, .bias = bias, .expert = expert});
}

void Llama::describe_stack(Blueprint& blueprint) const {
  for (Index layer = 0; layer < layers; ++layer) {
    const std::string block = fmt::format("{}.{}", names.layers, layer);
    const std::string attn = block + "." + names.attn, mlp = block + "." + names.mlp;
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
    blueprint.add_linear({attn + "." + names.o, heads * head_dim, dim, output_bias.value_or(attention_bias)});
    blueprint.add_norm(block + "." + names.mlp_norm, dim, false);
    blueprint.add_module(mlp, true);
    if (!is_mixture(layer)) {
      describe_feed_forward(blueprint, mlp, std::nullopt);
      continue;
    }
    blueprint.add_linear({.name = mlp + "." + mixture.router, .in = dim, .out = experts, .routes = true});
    for (Index expert = 0; expert < experts; ++expert)
      describe_feed_forward(blueprint, fmt::format("{}.experts.{}", mlp, expert), expert);
  }
  blueprint.add_norm(names.norm, dim, false, true);

  const std::string attn = names.layers + ".*." + names.attn, mlp = names.layers + ".*." + names.mlp;
  blueprint.plan.insert(blueprint.plan.end(), {{attn, Style::region},
                                               {attn + "." + names.q, Style::column},
                                               {attn + "." + names.k, Style::column},
                                               {attn + "." + names.v, Style::column},
                                               {attn + "." + names.o, Style::row},
                                               {mlp, Style::region}});
  const auto plan_feed_forward = [&](const std::string& name) {
    blueprint.plan.insert(blueprint.plan.end(), {{name + "." + names.gate, Style::column},
                                                 {name + "." + names.up, Style::column},
                                                 {name + "." + names.down, Style::row}});
  };
  if (experts == 0 || !dense_layers.empty()) plan_feed_forward(mlp);
  if (experts > 0) plan_feed_forward(mlp + ".experts.*");
}

void Llama::describe(Blueprint& blueprint) const {
  blueprint.buffers.push_back({kFrequencies, {head_dim / 2}});
  blueprint.add_embedding(names.embed, vocab, dim, tied);
  describe_stack(blueprint);
  blueprint.add_head(names.head, names.embed);
  blueprint.plan.insert(blueprint.plan.end(), {{names.embed, Style::vocabulary}, {names.head, Style::vocabulary}});
  blueprint.sequence_parallel = true;
  blueprint.experts = experts;
  blueprint.top_k = top_k;
  blueprint.aux_loss = aux_loss;
}

Tensor Llama::frequencies() const {
  return at::pow(theta, at::arange(0, head_dim, 2, at::kFloat) / head_dim).reciprocal();
}

Tensor Llama::embed(Context& context, const Tensor& ids) const {
  const Tensor x = context.embedding(names.embed, ids);
  return padding ? at::where((context.split_sequence(ids) == *padding).unsqueeze(-1), x.detach(), x) : x;
}

Tensor Llama::attention(Context& context, Index layer, const std::string& name, const Tensor& x) const {
  return context.module(name, x, [this, &context, layer, name](const Tensor& input) {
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
    const Attention settings{.heads = heads,
                             .causal = causal,
                             .dropout = attention_dropout,
                             .window = windows.empty() ? 0 : windows.at(layer)};
    return context.linear(name + "." + names.o, attend(context, name + ".weights", settings, q, k, v));
  });
}

Tensor Llama::swiglu(Context& context, const std::string& name, const Tensor& x) const {
  const Tensor gate = at::silu(context.linear(name + "." + names.gate, x));
  return context.linear(name + "." + names.down, gate * context.linear(name + "." + names.up, x));
}

Tensors Llama::feed_forward(Context& context, Index layer, const std::string& name, const Tensor& x) const {
  return context.module(name, Tensors{x}, [this, &context, layer, name](const Tensors& inputs) {
    if (!is_mixture(layer)) return Tensors{swiglu(context, name, inputs[0])};
    const Expert run = [&](Index expert, const Tensor& tokens) {
      return swiglu(context, fmt::format("{}.experts.{}", name, expert), tokens);
    };
    return mix(context, name, inputs[0], top_k, run, mixture);
  });
}

Tensors Llama::block(Context& context, Index layer, const Tensors& inputs, Index sequence) const {
  const std::string name = fmt::format("{}.{}", names.layers, layer);
  return context.module(name, inputs, [this, &context, layer, name, sequence](const Tensors& given) {
    const std::string attn = name + "." + names.attn, mlp = name + "." + names.mlp;
    const Tensor mixed = attention(context, layer, attn, context.rms_norm(name + "." + names.attn_norm, given[0], eps));
    const Tensor h = given[0] + context.dropout(attn, mixed, residual_dropout, {.total = sequence});
    Tensors fed = feed_forward(context, layer, mlp, context.rms_norm(name + "." + names.mlp_norm, h, eps));
    fed[0] = h + context.dropout(mlp, fed[0], residual_dropout, {.total = sequence});
    if (given.size() == 1) return fed;
    return Tensors{fed[0], is_mixture(layer) ? fed[1] + given[1] : given[1].clone()};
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
    return aux_loss == 0
               ? sum
               : sum + balancing_loss(context, passed[1], layers - std::ssize(dense_layers), sequence) * aux_loss;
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

void read_experts(const Value& model, Llama& llama, Blueprint& blueprint) {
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
    Strings leftovers{"*rotary_emb.inv_freq"};
    llama_ = read_config(*checkpoint_, checkpoint_layers(model, "num_hidden_layers", "layers", leftovers));
    llama_.attention_dropout = checkpoint_dropout(model, "attention_dropout", 0);
    vocab_ = llama_.vocab;
    frequencies_ = read_frequencies(checkpoint_->config(), llama_);
    describe();
    blueprint_.size_checks = {{"the checkpoint's num_attention_heads", llama_.heads},
                              {"the checkpoint's num_key_value_heads", llama_.kv_heads},
                              {"the checkpoint's intermediate_size", llama_.ffn, false},
                              {"the checkpoint's vocab_size", llama_.vocab, false}};
    if (llama_.expert_ffn > 0)
      blueprint_.size_checks.push_back({"the checkpoint's moe_intermediate_size", llama_.expert_ffn, false});
    const LlamaNames& names = llama_.names;
    if (llama_.experts > 0) checkpoint_->expect_experts({names.mlp, names.gate, names.up, names.down});
    checkpoint_->bind(blueprint_, "model.", leftovers);
    if (const Index window = std::ranges::max(llama_.windows); window >= data_.sequence) {
      notes_.push_back(fmt::format(
          "the sliding window of {} hides nothing in samples of {} positions; a longer data.sequence checks it", window,
          data_.sequence));
    }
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
