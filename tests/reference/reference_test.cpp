// What the reference promises an engine. Its numbers are checked against Python PyTorch in test_oracles.py.

#include "harness/core/error.h"
#include "reference/context.h"
#include "reference/step.h"
#include "tests/reference/catch_with_torch.h"

namespace gradparity::reference {
namespace {

using Catch::Matchers::ContainsSubstring;

struct Case {
  explicit Case(const std::string& text)
      : scenario(scenario::parse_scenario(parse_written_json(text, "test"))), model(make_model(scenario)) {}

  PlainStep start(const std::string& precision) const {
    const Json json = parse_json(precision, "test");
    return {*model, scenario, scenario::Precision::parse(Value(json, "test")), at::kCPU, true};
  }

  scenario::Scenario scenario;
  std::unique_ptr<Model> model;
};

std::string tiny(const std::string& family, const std::string& options = "", const std::string& rest = "") {
  return R"({"data": {"sequence": 6}, "model": {"dim": 16, "family": ")" + family + '"' + options + "}" + rest + "}";
}

NamedTensors by_key(auto&& run, int step, bool* skipped = nullptr) {
  NamedTensors tensors;
  const StepResult result = run.step(step, [&](const Record& record) {
    REQUIRE(!tensors.contains(record.key));
    tensors[record.key] = record.scale == 1 ? record.tensor : widen(record.tensor) * record.scale;
  });
  if (skipped != nullptr) *skipped = result.skipped;
  return tensors;
}

double error_of(const Tensor& x, const Tensor& truth) {
  return ((x.to(at::kDouble) - truth).norm() / truth.to(at::kDouble).norm()).item<double>();
}

// Runs a model on its initial weights, and checks that it keeps to its blueprint.
class Audit final : public Context {
 public:
  explicit Audit(const Case& test)
      : Context(test.model->blueprint(), test.scenario, {}, at::kCPU), model_(*test.model) {}

  Tensor param(const std::string& name) override {
    const Parameter& parameter = blueprint().parameter(name);
    CHECK((parameter.shared || parameter.module == open_.back()));
    read.insert(name);
    return model_.initial(name);
  }
  Tensor buffer(const std::string& name) override { return model_.initial(name); }

  Strings called;
  std::set<std::string> read;

 private:
  Tensors run_module(const std::string& name, const Tensors& inputs, const Body& body) override {
    called.push_back(name);
    const PlanEntry* entry = blueprint().planned(name);
    const PlanEntry* outer = blueprint().planned(open_.back());
    const bool in_region = outer != nullptr && outer->style == Style::region;
    CAPTURE(name);
    if (blueprint().linears().contains(name)) CHECK((entry != nullptr) == in_region);
    if (blueprint().watched.contains(name)) CHECK((!in_region && inputs[0].dim() == 3));
    open_.push_back(name);
    Tensors outputs = body(inputs);
    open_.pop_back();
    return outputs;
  }

  const Model& model_;
  Strings open_{""};
};

TEST_CASE("every family keeps to its blueprint") {
  const std::string family = GENERATE("llama", "gpt2", "speech_llama", "dit");
  const Case test(tiny(family, GENERATE("", R"(, "lora": {"rank": 2})")));
  CAPTURE(family);
  Audit audit(test);
  test.model->forward(audit, test.model->batch(0));
  const Blueprint& blueprint = test.model->blueprint();
  CHECK(std::ranges::is_permutation(audit.called, blueprint.modules));
  CHECK(audit.read.size() == blueprint.parameters().size());
  for (const Parameter& parameter : blueprint.parameters()) {
    const Tensor values = test.model->initial(parameter.name);
    CHECK(values.min().item<float>() < values.max().item<float>());
  }

  scenario::Scenario resolved = test.scenario;
  resolved.model = blueprint.options;
  CHECK(make_model(resolved)->blueprint().options == blueprint.options);
}

TEST_CASE("narrow precisions lie near the truth, and as far from it as their rounding") {
  const std::string family = GENERATE("llama", "gpt2", "speech_llama", "dit");
  const Case test(tiny(family));
  const NamedTensors truth = by_key(test.start(R"("fp64")"), 0);
  const std::vector<std::pair<std::string, DType>> precisions{{R"("fp32")", DType::fp32},
                                                              {R"("bf16")", DType::bf16},
                                                              {R"("fp16")", DType::fp16},
                                                              {R"({"autocast": "bf16"})", DType::bf16}};
  for (const auto& [precision, type] : precisions) {
    const NamedTensors run = by_key(test.start(precision), 0);
    REQUIRE(run.size() == truth.size());
    for (const auto& [key, tensor] : truth) {
      if (!matches("*grad/*", key)) continue;
      CAPTURE(family, precision, key);
      const double roundings = error_of(run.at(key), tensor) / unit_roundoff(type);
      CHECK((roundings > 0.02 && roundings < 50));
      if (key.starts_with("grad/")) CHECK(dtype_of(run.at(key)) == DType::fp32);
    }
  }
}

TEST_CASE("policies set the dtypes of module outputs") {
  const Case test(tiny("dit"));
  const auto output = [&](const std::string& precision, const std::string& module) {
    return dtype_of(by_key(test.start(precision), 0).at("activation/" + module));
  };
  const std::string autocast = R"({"compute": "bf16", "autocast": "fp16"})";
  CHECK(output(autocast, "final.norm") == DType::fp32);
  CHECK(output(autocast, "final.proj") == DType::fp16);
  CHECK(output(R"({"compute": "bf16", "output": "fp32"})", "single.0") == DType::fp32);
  CHECK(output(R"({"compute": "bf16", "output": "fp32"})", "single.0.mlp") == DType::bf16);
  CHECK(output(R"({"compute": "bf16", "overrides": [{"module": "final", "compute": "fp32"}]})", "final.proj") ==
        DType::fp32);
  CHECK(output(R"({"overrides": [{"module": "*norm", "output": "fp16"}]})", "final.norm") == DType::fp16);
}

TEST_CASE("the loss scaler skips a step that overflows, and backs off until one fits") {
  const Case test(tiny("llama"));
  PlainStep run = test.start(R"({"compute": "fp16", "loss_scale": 16777216})");
  int skipped = 0;
  for (; skipped < 20; ++skipped) {
    bool was_skipped = false;
    const NamedTensors tensors = by_key(run, 0, &was_skipped);
    CHECK(tensors.at("updated/norm.weight").equal(tensors.at("param/norm.weight")) == was_skipped);
    CHECK(tensors.contains("grad_norm") != was_skipped);
    if (!was_skipped) break;
  }
  CHECK((skipped > 0 && skipped < 20));
}

TEST_CASE("accumulation changes neither the gradients nor the dropout masks") {
  const auto run = [](const std::string& accumulation) {
    const std::string train = R"(, "layouts": "single", "train": {"accumulation": )" + accumulation + "}";
    return by_key(Case(tiny("gpt2", R"(, "dropout": 0.3)", train)).start(R"("fp64")"), 1);
  };
  const NamedTensors whole = run("1"), parts = run("4");
  for (const auto& [key, tensor] : whole) {
    CAPTURE(key);
    if (!key.starts_with("microbatch") && !key.starts_with("updated/")) CHECK(error_of(parts.at(key), tensor) < 1e-13);
  }
}

TEST_CASE("a part of a mask is that part of the whole mask") {
  const Random random(7);
  const Tensor whole = random.mask({20, 30, 40}, Box::whole({20, 30, 40}), 0.25);
  CHECK(std::abs(whole.to(at::kDouble).mean().item<double>() - 0.75) < 0.01);
  CHECK(random.mask({20, 30, 40}, {{3, 11, 0}, {2, 7, 40}}, 0.25).equal(whole.narrow(0, 3, 2).narrow(1, 11, 7)));
  CHECK(!random.fork("other").mask({20, 30, 40}, Box::whole({20, 30, 40}), 0.25).equal(whole));
}

TEST_CASE("later steps leave recorded tensors alone, and start from loaded weights") {
  const Case test(tiny("llama"));
  PlainStep run = test.start(R"("fp32")");
  const NamedTensors first = by_key(run, 0);
  const Tensor loaded = at::full({16}, 0.5, at::kDouble);
  run.load_weights({{"norm.weight", loaded}});
  const NamedTensors second = by_key(run, 1);
  CHECK(second.at("param/norm.weight").equal(loaded.to(at::kFloat)));
  CHECK(second.at("param/head.weight").equal(first.at("updated/head.weight")));
  CHECK(!second.at("input/input_ids").equal(first.at("input/input_ids")));
  for (const auto& [key, tensor] : by_key(test.start(R"("fp32")"), 0)) CHECK(tensor.equal(first.at(key)));
}

TEST_CASE("a module pattern picks the outermost modules that it matches") {
  const Case test(tiny("llama"));
  const Blueprint& blueprint = test.model->blueprint();
  CHECK(blueprint.matching({"layers.*"}) == Strings{"layers.0", "layers.1"});
  CHECK(blueprint.matching({"*.attn", "layers.1"}) == Strings{"layers.0.attn", "layers.1", "layers.1.attn"});
}

TEST_CASE("a scenario that does not fit its model is refused with the field") {
  const auto refuses = [](const std::string& text, const std::string& message) {
    CHECK_THROWS_AS(Case(text), InputError);
    CHECK_THROWS_WITH(Case(text), ContainsSubstring(message));
  };
  const auto grouped = [](const std::string& parameters, const std::string& by) {
    return R"(, "train": {"optimizer": {"name": "adam_mini", "groups": [{"parameters": ")" + parameters +
           R"(", "by": ")" + by + R"("}]}})";
  };
  refuses(tiny("lama"), R"(model.family: unknown value "lama"; did you mean "llama"?)");
  refuses(R"({"model": {"famly": "llama", "dim": 8}})", R"(model.famly: unknown key; did you mean "family"?)");
  refuses(tiny("llama", R"(, "layer": 1)"), R"(model.layer: unknown key; did you mean "layers"?)");
  refuses(tiny("llama", R"(, "heads": 3)"), "model.heads: 3 does not divide model.dim");
  refuses(tiny("llama", R"(, "kv_heads": 3)"), "model.kv_heads: 3 does not divide");
  refuses(tiny("llama", R"(, "head_dim": 3)"), "model.head_dim: heads of 3 features");
  refuses(tiny("llama", R"(, "kv_heads": 2)", R"(, "layouts": "tp=4")"), "model.kv_heads: 2 cannot be split");
  refuses(tiny("llama", R"(, "heads": 8)", R"(, "layouts": "tp=8,sp")"), "data.sequence: 6 cannot be split");
  refuses(tiny("gpt2", R"(, "positions": 4)"), "data.sequence: 6 is more than");
  refuses(tiny("dit", "", R"(, "layouts": "tp=2,sp")"), "remove sp");
  refuses(tiny("dit", "", R"(, "train": {"label_smoothing": 0.1})"), "train.label_smoothing");
  refuses(tiny("llama", "", R"(, "train": {"freeze": "*"})"), "no parameter is left");
  refuses(tiny("llama", "", R"(, "train": {"freeze": "embd"})"), R"(train.freeze: the pattern "embd" fits no)");
  refuses(tiny("llama", "", R"(, "sharding": {"units": "blocks.*"})"), "sharding.units: the pattern");
  refuses(tiny("llama", R"(, "lora": {"targets": "*.q_proj"})"), "model.lora.targets: the pattern");
  refuses(tiny("dit", "", grouped("patch_embed.weight", "neuron")), "patch_embed.weight of shape [16, 3, 1, 4, 4]");
  refuses(tiny("llama", "", grouped("*.mlp", "head")), "not attention heads");
}

class Regression final : public Model {
 public:
  explicit Regression(const scenario::Scenario& scenario) : Model(scenario) { blueprint_.add_linear({"fit", 3, 1}); }
  Batch batch(int step) const override { return {{"x", random(step, "x").values({data_.batch, 3})}}; }
  Index terms(const Batch& batch) const override { return batch.at("x").size(0); }
  Tensor forward(Context& context, const Batch& batch) const override {
    return widen(context.linear("fit", batch.at("x"))).sum();
  }
};

TEST_CASE("a user's own family runs") {
  register_family("regression", [](const Value&, const scenario::Scenario& scenario) {
    return std::make_unique<Regression>(scenario);
  });
  const NamedTensors run = by_key(Case(R"({"model": {"family": "regression"}})").start(R"("fp64")"), 0);
  CHECK(error_of(run.at("grad/fit.weight"), run.at("input/x").to(at::kDouble).mean(0)) < 1e-14);
  CHECK_THROWS_WITH(Case(R"({"model": {"family": "regression"}, "layouts": "tp=2"})"), ContainsSubstring("has none"));
}

}  // namespace
}  // namespace gradparity::reference
