// A model of your own, checked under every layout. The program is gradparity with one more family:
//
//   own_model run own_model.json
#include "harness/run/engine.h"
#include "reference/context.h"
#include "reference/model.h"

namespace {

using namespace gradparity;
using namespace gradparity::reference;

// An embedding, residual feed-forward blocks, and a tied head.
class Stack final : public Model {
 public:
  Stack(const Value& model, const scenario::Scenario& scenario) : Model(scenario) {
    Options options(model, {"dim", "layers", "vocab"}, blueprint_.options);
    const Index dim = options.size("dim", 24), layers = options.layers("layers", 2);
    vocab_ = options.size("vocab", 53);

    // What there is...
    blueprint_.add_embedding("tokens", vocab_, dim, /*tied=*/true);
    for (Index layer = 0; layer < layers; ++layer) {
      const std::string block = "blocks." + std::to_string(layer);
      blueprint_.add_block(block);
      blueprint_.add_norm(block + ".norm", dim, /*bias=*/true);
      blueprint_.add_module(block + ".mlp", /*watch=*/true);
      blueprint_.add_linear({block + ".mlp.up", dim, 3 * dim, /*bias=*/true});
      blueprint_.add_linear({block + ".mlp.down", 3 * dim, dim, /*bias=*/true});
    }
    head_weight_ = blueprint_.add_head("head", "tokens");

    // ...and how tensor parallelism cuts it.
    blueprint_.plan = {{"tokens", Style::vocabulary},
                       {"*.mlp", Style::region},
                       {"*.up", Style::column},
                       {"*.down", Style::row},
                       {"head", Style::vocabulary}};
    blueprint_.size_checks = {{"model.dim", dim, false}, {"model.vocab", vocab_, false}};
    blueprint_.sequence_parallel = true;
  }

  Tensor forward(Context& context, const Batch& batch) const override {
    Tensor x = context.embedding("tokens", batch.at("input_ids"));
    for (const std::string& block : blueprint_.blocks) {
      x = context.module(block, x, [&context, block](const Tensor& input) {
        const Tensor normed = context.layer_norm(block + ".norm", input, 1e-5);
        return input + context.module(block + ".mlp", normed, [&context, block](const Tensor& inside) {
          return context.linear(block + ".mlp.down", at::gelu(context.linear(block + ".mlp.up", inside)));
        });
      });
    }
    return context.lm_loss("head", head_weight_, x, batch.at("labels"));
  }

 private:
  std::string head_weight_;
};

}  // namespace

int main(int argc, char** argv) {
  register_family("stack", [](const Value& model, const scenario::Scenario& scenario) {
    return std::make_unique<Stack>(model, scenario);
  });
  return run::main(argc, argv);
}
