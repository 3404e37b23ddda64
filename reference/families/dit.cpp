// A small diffusion transformer in the manner of Flux. Double-stream blocks keep separate weights for the text and the
// image, single-stream blocks share them, and a condition vector shifts, scales and gates every layer norm.
#include <array>

#include "reference/attention.h"
#include "reference/families/families.h"

namespace gradparity::reference {
namespace {

constexpr Index kChannels = 3;
constexpr double kEps = 1e-6;
const std::array<std::string, 2> kStreams{".img_", ".txt_"};

// Each is [rows, 1, dim].
Tensors modulation(Context& context, const std::string& name, const Tensor& condition, Index parts) {
  return context.linear(name, condition).chunk(parts, -1);
}

Tensor adaptive_norm(Context& context, const std::string& name, const Tensor& x, const Tensor& shift,
                     const Tensor& scale) {
  return context.layer_norm(name, x, kEps) * (1 + scale) + shift;
}

Tensor feed_forward(Context& context, const std::string& name, const Tensor& x) {
  return context.module(name, x, [&context, name](const Tensor& input) {
    return context.linear(name + ".down", at::gelu(context.linear(name + ".up", input), "tanh"));
  });
}

class Dit final : public Model {
 public:
  Dit(const Value& model, const scenario::Scenario& scenario) : Model(scenario) {
    Options options(model,
                    {"dim", "heads", "ffn", "double_layers", "single_layers", "patch", "text_length", "text_dim"},
                    blueprint_.options);
    dim_ = options.size("dim", 32);
    heads_ = options.size("heads", 4);
    ffn_ = options.size("ffn", 54);
    double_layers_ = options.layers("double_layers", 1);
    single_layers_ = options.layers("single_layers", 1);
    patch_ = options.size("patch", 4, 64);
    text_length_ = options.size("text_length", 5);
    text_dim_ = options.size("text_dim", 12);
    require_divides(model["heads"], heads_, "model.dim", dim_);
    if (heads_ == dim_) model["heads"].refuse("a head of one feature cannot be normalised; give fewer heads");
    describe();
  }

  // The image is one frame, one patch high and `sequence` patches wide.
  Batch batch(int step) const override {
    const Index rows = data_.batch, patches = data_.sequence;
    return {{"latents", random(step, "latents").values({rows, kChannels, 1, patch_, patches * patch_})},
            {"text", random(step, "text").values({rows, text_length_, text_dim_})},
            {"condition", random(step, "condition").values({rows, text_dim_})},
            {"target", random(step, "target").values({rows, patches, patch_size()})},
            {"mask", counted_positions(step).to(at::kLong)}};
  }

  Index terms(const Batch& batch) const override { return batch.at("mask").sum().item<Index>(); }

  Tensor forward(Context& context, const Batch& batch) const override {
    Tensor image = embed_patches(context, batch.at("latents"));
    image = image + context.buffer("positions").to(image.scalar_type());
    const Tensor text = context.linear("text_in", batch.at("text"));
    const Tensor condition = at::silu(context.linear("condition_in", batch.at("condition").unsqueeze(1)));
    Tensors streams{image, text};
    for (Index layer = 0; layer < double_layers_; ++layer) {
      streams = double_block(context, fmt::format("double.{}", layer), {streams[0], streams[1], condition});
    }
    Tensor x = at::cat(streams, 1);
    for (Index layer = 0; layer < single_layers_; ++layer) {
      x = single_block(context, fmt::format("single.{}", layer), {x, condition});
    }
    const Tensor predicted =
        context.module("final", {x.narrow(1, 0, image.size(1)), condition}, [&context](const Tensors& in) {
          const Tensors by = modulation(context, "final.mod", in[1], 2);
          return Tensors{context.linear("final.proj", adaptive_norm(context, "final.norm", in[0], by[0], by[1]))};
        })[0];
    return ((widen(predicted) - batch.at("target")).square().mean(-1) * batch.at("mask")).sum();
  }

 private:
  Index patch_size() const { return kChannels * patch_ * patch_; }

  void describe_attention(const std::string& name, const Strings& streams) {
    blueprint_.add_module(name, true);
    for (const std::string& stream : streams) {
      blueprint_.add_linear({.name = name + stream + "qkv",
                             .in = dim_,
                             .out = 3 * dim_,
                             .bias = true,
                             .head_dim = dim_ / heads_,
                             .grouping = scenario::Grouping::head});
    }
    blueprint_.add_norm(name + ".q_norm", dim_ / heads_, false);
    blueprint_.add_norm(name + ".k_norm", dim_ / heads_, false);
    for (const std::string& stream : streams) blueprint_.add_linear({name + stream + "proj", dim_, dim_, true});
  }

  void describe_feed_forward(const std::string& name) {
    blueprint_.add_module(name, true);
    blueprint_.add_linear({name + ".up", dim_, ffn_, true});
    blueprint_.add_linear({name + ".down", ffn_, dim_, true});
  }

  void describe() {
    blueprint_.buffers = {{"positions", {data_.sequence, dim_}}};
    blueprint_.add_module("patch_embed");
    blueprint_.add(
        {.name = "patch_embed.weight", .shape = {dim_, kChannels, 1, patch_, patch_}, .module = "patch_embed"});
    blueprint_.add({.name = "patch_embed.bias",
                    .shape = {dim_},
                    .module = "patch_embed",
                    .kind = Parameter::Kind::bias,
                    .grouping = scenario::Grouping::adam});
    blueprint_.add_linear({"text_in", text_dim_, dim_, true});
    blueprint_.add_linear({"condition_in", text_dim_, dim_, true});
    for (Index layer = 0; layer < double_layers_; ++layer) {
      const std::string block = fmt::format("double.{}", layer);
      blueprint_.add_block(block);
      for (const std::string& stream : kStreams) {
        blueprint_.add_linear({block + stream + "mod", dim_, 6 * dim_, true});
        blueprint_.add_module(block + stream + "norm1", true);
      }
      describe_attention(block + ".attn", {kStreams.begin(), kStreams.end()});
      for (const std::string& stream : kStreams) {
        blueprint_.add_module(block + stream + "norm2", true);
        describe_feed_forward(block + stream + "mlp");
      }
    }
    for (Index layer = 0; layer < single_layers_; ++layer) {
      const std::string block = fmt::format("single.{}", layer);
      blueprint_.add_block(block);
      blueprint_.add_linear({block + ".mod", dim_, 3 * dim_, true});
      blueprint_.add_module(block + ".norm", true);
      describe_attention(block + ".attn", {"."});
      describe_feed_forward(block + ".mlp");
    }
    blueprint_.add_module("final");
    blueprint_.add_linear({"final.mod", dim_, 2 * dim_, true});
    blueprint_.add_module("final.norm", true);
    blueprint_.add_linear({"final.proj", dim_, patch_size(), true});
    blueprint_.watched.insert("final.proj");
    blueprint_.plan = {{"*.attn", Style::region},    {"*.attn.*qkv", Style::column, {dim_, dim_, dim_}},
                       {"*.attn.*proj", Style::row}, {"*mlp", Style::region},
                       {"*mlp.up", Style::column},   {"*mlp.down", Style::row}};
    blueprint_.size_checks = {{"model.heads", heads_}, {"model.ffn", ffn_, false}};
  }

  // A convolution whose stride is its kernel is a product with each patch, and that is deterministic on every device.
  Tensor embed_patches(Context& context, const Tensor& latents) const {
    return context.module("patch_embed", latents, [this, &context](const Tensor& input) {
      const Tensor patches = input.unflatten(-1, {-1, patch_}).movedim(-2, 1).flatten(2);
      const Tensor y = context.matmul("patch_embed", patches, context.param("patch_embed.weight").flatten(1));
      return y + context.param("patch_embed.bias").to(y.scalar_type());
    });
  }

  // All streams attend to each other. Each has its own linears, whose names start with its entry in `streams`.
  Tensors attention(Context& context, const std::string& name, const Strings& streams, const Tensors& inputs) const {
    return context.module(name, inputs, [this, &context, name, streams](const Tensors& in) {
      Tensors fused;
      Shape lengths;
      for (std::size_t s = 0; s < streams.size(); ++s) {
        fused.push_back(context.linear(name + streams[s] + "qkv", in[s]));
        lengths.push_back(in[s].size(1));
      }
      const Tensors qkv = split_heads(at::cat(fused, 1), dim_ / heads_).chunk(3, 1);
      const Tensor q = context.rms_norm(name + ".q_norm", qkv[0], kEps);
      const Tensor k = context.rms_norm(name + ".k_norm", qkv[1], kEps);
      Tensors out =
          attend(context, name, {.heads = heads_, .causal = false}, q, k, qkv[2]).split_with_sizes(lengths, 1);
      for (std::size_t s = 0; s < streams.size(); ++s) out[s] = context.linear(name + streams[s] + "proj", out[s]);
      return out;
    });
  }

  // (image, text, condition) -> (image, text)
  Tensors double_block(Context& context, const std::string& name, const Tensors& inputs) const {
    return context.module(name, inputs, [this, &context, name](const Tensors& in) {
      std::array<Tensors, 2> by;
      Tensors normed;
      for (std::size_t s = 0; s < 2; ++s) {
        by[s] = modulation(context, name + kStreams[s] + "mod", in[2], 6);
        normed.push_back(adaptive_norm(context, name + kStreams[s] + "norm1", in[s], by[s][0], by[s][1]));
      }
      Tensors out = attention(context, name + ".attn", {kStreams.begin(), kStreams.end()}, normed);
      for (std::size_t s = 0; s < 2; ++s) {
        const Tensor h = in[s] + by[s][2] * out[s];
        const Tensor modulated = adaptive_norm(context, name + kStreams[s] + "norm2", h, by[s][3], by[s][4]);
        out[s] = h + by[s][5] * feed_forward(context, name + kStreams[s] + "mlp", modulated);
      }
      return out;
    });
  }

  // (both streams, condition) -> both streams
  Tensor single_block(Context& context, const std::string& name, const Tensors& inputs) const {
    return context.module(name, inputs, [this, &context, name](const Tensors& in) {
      const Tensors by = modulation(context, name + ".mod", in[1], 3);
      const Tensor normed = adaptive_norm(context, name + ".norm", in[0], by[0], by[1]);
      const Tensor mixed = attention(context, name + ".attn", {"."}, {normed})[0];
      return Tensors{in[0] + by[2] * (mixed + feed_forward(context, name + ".mlp", normed))};
    })[0];
  }

  Index dim_ = 0, heads_ = 0, ffn_ = 0, double_layers_ = 0, single_layers_ = 0, patch_ = 0, text_length_ = 0,
        text_dim_ = 0;
};

}  // namespace

std::unique_ptr<Model> make_dit(const Value& model, const scenario::Scenario& scenario) {
  return std::make_unique<Dit>(model, scenario);
}

}  // namespace gradparity::reference
