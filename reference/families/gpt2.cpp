// GPT-2, with Hugging Face's names and transposed weights.
#include <cmath>

#include "harness/core/error.h"
#include "reference/attention.h"
#include "reference/families/families.h"

namespace gradparity::reference {
namespace {

using scenario::Scenario;

const std::string kTokens = "transformer.wte", kPositions = "transformer.wpe", kNorm = "transformer.ln_f";

std::string block_name(Index layer) { return fmt::format("transformer.h.{}", layer); }

class Gpt2 final : public Loadable {
 public:
  Gpt2(const Value& model, const Scenario& scenario) : Loadable(scenario) {
    Options options(model, {"dim", "layers", "heads", "ffn", "vocab", "positions", "tied", "dropout"},
                    blueprint_.options);
    dim_ = options.size("dim", 64);
    layers_ = options.layers("layers", 2);
    heads_ = options.size("heads", 4);
    ffn_ = options.size("ffn", 4 * dim_, 4 * Options::kMostSize);
    vocab_ = options.size("vocab", 131, Options::kMostTokens);
    positions_ = model["positions"] ? options.size("positions", 0, Options::kMostTokens) : data_.sequence;
    tied_ = options.flag("tied", true);
    embedding_dropout_ = attention_dropout_ = residual_dropout_ = options.dropout();
    require_divides(model["heads"], heads_, "model.dim", dim_);
    blueprint_.size_checks = {{"model.heads", heads_}, {"model.ffn", ffn_, false}, {"model.vocab", vocab_, false}};
    describe(scenario);
  }

  Gpt2(Checkpoint checkpoint, const Value& model, const Scenario& scenario) : Loadable(scenario) {
    checkpoint_ = std::move(checkpoint);
    // Attention always computes in fp32 here, so reorder_and_upcast_attn changes nothing.
    checkpoint_->allow({"n_embd", "n_layer", "n_head", "n_inner", "n_positions", "n_ctx", "vocab_size", "embd_pdrop",
                        "attn_pdrop", "resid_pdrop", "layer_norm_epsilon", "activation_function", "tie_word_embeddings",
                        "scale_attn_weights", "scale_attn_by_inverse_layer_idx", "reorder_and_upcast_attn", "summary_*",
                        "n_special", "predict_special_tokens"});
    checkpoint_->require("n_special", 0);
    const Value config = checkpoint_->config();
    dim_ = config["n_embd"].integer(1, Options::kMostSize);
    Strings leftovers{"*.attn.bias", "*.attn.masked_bias"};
    layers_ = checkpoint_layers(model, "n_layer", "h", leftovers);
    heads_ = config["n_head"].integer(1, dim_);
    ffn_ = config["n_inner"].integer_or(4 * dim_, 1, 4 * Options::kMostSize);
    vocab_ = config["vocab_size"].integer_or(50257, 1, Options::kMostTokens);
    positions_ = config["n_positions"].integer_or(1024, 1, Options::kMostTokens);
    tied_ = config["tie_word_embeddings"].boolean_or(true);
    embedding_dropout_ = checkpoint_dropout(model, "embd_pdrop", 0.1);
    attention_dropout_ = checkpoint_dropout(model, "attn_pdrop", 0.1);
    residual_dropout_ = checkpoint_dropout(model, "resid_pdrop", 0.1);
    eps_ = config["layer_norm_epsilon"].number_or(eps_, 0, 1);
    scale_by_size_ = config["scale_attn_weights"].boolean_or(true);
    scale_by_depth_ = config["scale_attn_by_inverse_layer_idx"].boolean_or(false);
    if (const Value activation = config["activation_function"]) {
      exact_gelu_ = activation.choice({"gelu_new", "gelu_pytorch_tanh", "gelu_fast", "gelu"}) == "gelu";
    }
    require_divides(config["n_head"], heads_, "n_embd", dim_);
    blueprint_.size_checks = {{"the checkpoint's n_head", heads_},
                              {"the checkpoint's n_inner", ffn_, false},
                              {"the checkpoint's vocab_size", vocab_, false}};
    describe(scenario);
    checkpoint_->bind(blueprint_, "transformer.", leftovers);
  }

  Tensor forward(Context& context, const Batch& batch) const override {
    const Tensor& ids = batch.at("input_ids");
    const Cut cut{.total = ids.size(1)};
    const auto first = [&] {
      const Tensor positions = context.split_sequence(at::arange(cut.total, ids.options()).unsqueeze(0));
      const Tensor x = context.embedding(kTokens, ids);
      return Tensors{
          context.dropout("transformer.drop", x + context.embedding(kPositions, positions), embedding_dropout_, cut)};
    };
    const auto last = [&](const Tensors& passed) {
      return context.lm_loss("lm_head", head_weight_, context.layer_norm(kNorm, passed[0], eps_), batch.at("labels"));
    };
    return context.pipeline(
        {first, [&](Index layer, const Tensors& passed) { return Tensors{block(context, layer, passed[0], cut)}; },
         last});
  }

 private:
  Tensor block(Context& context, Index layer, const Tensor& x, const Cut& cut) const {
    return context.module(block_name(layer), x, [this, &context, layer, cut](const Tensor& input) {
      const std::string name = block_name(layer), attn = name + ".attn", mlp = name + ".mlp";
      const Tensor mixed = attention(context, attn, layer, context.layer_norm(name + ".ln_1", input, eps_));
      const Tensor h = input + context.dropout(attn, mixed, residual_dropout_, cut);
      const Tensor fed = feed_forward(context, mlp, context.layer_norm(name + ".ln_2", h, eps_));
      return h + context.dropout(mlp, fed, residual_dropout_, cut);
    });
  }

  void describe(const Scenario& scenario) {
    if (data_.sequence > positions_) {
      throw InputError("{}: data.sequence: {} is more than the model's {} positions; give a shorter sequence",
                       scenario.where(), data_.sequence, positions_);
    }
    blueprint_.add_embedding(kTokens, vocab_, dim_, tied_);
    blueprint_.add_embedding(kPositions, positions_, dim_, false);
    for (Index layer = 0; layer < layers_; ++layer) {
      const std::string block = block_name(layer);
      blueprint_.add_block(block);
      blueprint_.add_norm(block + ".ln_1", dim_, true);
      blueprint_.add_module(block + ".attn", true);
      blueprint_.add_linear({.name = block + ".attn.c_attn",
                             .in = dim_,
                             .out = 3 * dim_,
                             .bias = true,
                             .transposed = true,
                             .head_dim = dim_ / heads_,
                             .grouping = scenario::Grouping::head});
      blueprint_.add_linear(
          {.name = block + ".attn.c_proj", .in = dim_, .out = dim_, .bias = true, .transposed = true});
      blueprint_.add_norm(block + ".ln_2", dim_, true);
      blueprint_.add_module(block + ".mlp", true);
      blueprint_.add_linear({.name = block + ".mlp.c_fc", .in = dim_, .out = ffn_, .bias = true, .transposed = true});
      blueprint_.add_linear({.name = block + ".mlp.c_proj", .in = ffn_, .out = dim_, .bias = true, .transposed = true});
    }
    blueprint_.add_norm(kNorm, dim_, true, true);
    head_weight_ = blueprint_.add_head("lm_head", kTokens);
    blueprint_.plan = {{kTokens, Style::vocabulary},
                       {"*.attn", Style::region},
                       {"*.attn.c_attn", Style::column, {dim_, dim_, dim_}},
                       {"*.mlp", Style::region},
                       {"*.mlp.c_fc", Style::column},
                       {"*.c_proj", Style::row},
                       {"lm_head", Style::vocabulary}};
    blueprint_.sequence_parallel = blueprint_.context_parallel = blueprint_.pipelined = true;
  }

  Tensor attention(Context& context, const std::string& name, Index layer, const Tensor& x) const {
    const Index head_dim = dim_ / heads_;
    const double scale = (scale_by_size_ ? 1 / std::sqrt(head_dim) : 1.0) / (scale_by_depth_ ? layer + 1 : 1);
    const Attention settings{.heads = heads_, .dropout = attention_dropout_, .scale = scale};
    return context.module(name, x, [&context, name, head_dim, settings](const Tensor& input) {
      const Tensors qkv = split_heads(context.linear(name + ".c_attn", input), head_dim).chunk(3, 1);
      return context.linear(name + ".c_proj", attend(context, name + ".weights", settings, qkv[0], qkv[1], qkv[2]));
    });
  }

  Tensor feed_forward(Context& context, const std::string& name, const Tensor& x) const {
    return context.module(name, x, [this, &context, name](const Tensor& input) {
      const Tensor hidden = context.linear(name + ".c_fc", input);
      return context.linear(name + ".c_proj", at::gelu(hidden, exact_gelu_ ? "none" : "tanh"));
    });
  }

  Index dim_ = 0, layers_ = 0, heads_ = 0, ffn_ = 0, positions_ = 0;
  bool tied_ = true, exact_gelu_ = false, scale_by_size_ = true, scale_by_depth_ = false;
  double embedding_dropout_ = 0, attention_dropout_ = 0, residual_dropout_ = 0, eps_ = 1e-5;
  std::string head_weight_;
};

}  // namespace

std::unique_ptr<Model> make_gpt2(const Value& model, const Scenario& scenario) {
  return std::make_unique<Gpt2>(model, scenario);
}

std::unique_ptr<Model> load_gpt2(Checkpoint checkpoint, const Value& model, const Scenario& scenario) {
  return std::make_unique<Gpt2>(std::move(checkpoint), model, scenario);
}

}  // namespace gradparity::reference
