// A frozen speech encoder, a trained adapter and a frozen Llama. The adapted speech takes the place of the text's
// embeddings in the first half of each row.
#include "reference/families/families.h"
#include "reference/families/llama.h"

namespace gradparity::reference {
namespace {

class SpeechLlama final : public Model {
 public:
  SpeechLlama(const Value& model, const scenario::Scenario& scenario) : Model(scenario) {
    const Strings own{"features", "encoder_layers", "adapter_dim"};
    encoder_ = llm_ = Llama::read(model, own, blueprint_);
    Options options(model, model.keys(), blueprint_.options);
    features_ = options.size("features", 12);
    encoder_.layers = options.layers("encoder_layers", 1);
    const Index hidden = options.size("adapter_dim", 40), dim = llm_.dim;
    encoder_.names = LlamaNames::under("encoder");
    encoder_.causal = false;
    llm_.names = LlamaNames::under("llm");
    vocab_ = llm_.vocab;

    blueprint_.add_module("encoder");
    blueprint_.add_linear({"encoder.input", features_, dim, true});
    encoder_.describe_stack(blueprint_);
    blueprint_.add_block("adapter");
    blueprint_.add_norm("adapter.pre_norm", dim, false);
    blueprint_.add_linear({"adapter.up", dim, 2 * hidden});
    blueprint_.add_linear({"adapter.down", hidden, dim});
    blueprint_.add_norm("adapter.post_norm", dim, false);
    blueprint_.add_module("llm");
    llm_.describe(blueprint_);
    blueprint_.freeze({"encoder", "llm"});
    blueprint_.context_parallel = true;
  }

  Tensor initial(const std::string& name) const override {
    return name == Llama::kFrequencies ? llm_.frequencies() : Model::initial(name);
  }

  Batch batch(int step) const override {
    Batch batch = Model::batch(step);
    batch["audio"] = random(step, "audio").values({data_.batch, data_.sequence, features_});
    return batch;
  }

  Tensor forward(Context& context, const Batch& batch) const override {
    const Tensor &ids = batch.at("input_ids"), &labels = batch.at("labels");
    const Index sequence = ids.size(1);
    const Tensor audio = context.split_sequence(batch.at("audio"));
    const Tensor encoded = context.module("encoder", audio, [this, &context, sequence](const Tensor& input) {
      return encoder_.stack(context, context.linear("encoder.input", input), sequence);
    });
    const Tensor adapted = context.module("adapter", encoded, [&context, eps = llm_.eps](const Tensor& input) {
      const Tensors halves =
          context.linear("adapter.up", context.rms_norm("adapter.pre_norm", input, eps)).chunk(2, -1);
      return context.rms_norm("adapter.post_norm", context.linear("adapter.down", halves[0] * at::silu(halves[1])),
                              eps);
    });
    const Tensor spoken = context.split_sequence(at::arange(sequence, ids.options()).view({1, -1, 1}) * 2 < sequence);
    return context.module("llm", adapted, [this, &context, ids, labels, spoken](const Tensor& input) {
      return llm_.loss(context, at::where(spoken, input, llm_.embed(context, ids)), labels);
    });
  }

 private:
  Llama encoder_, llm_;
  Index features_ = 0;
};

}  // namespace

std::unique_ptr<Model> make_speech_llama(const Value& model, const scenario::Scenario& scenario) {
  return std::make_unique<SpeechLlama>(model, scenario);
}

}  // namespace gradparity::reference
