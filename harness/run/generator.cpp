#include "harness/core/launcher.h"
#include "harness/run/commands.h"
#include "reference/random.h"

namespace gradparity::run {
namespace {

class Dice {
 public:
  explicit Dice(Index seed) : random_(reference::Random(seed).fork("scenario")) {}

  int between(int least, int most) { return least + static_cast<int>(random_.below(thrown_++, most - least + 1)); }
  bool chance(double p) { return random_.uniform(thrown_++) < p; }

  template <class T>
  T one_of(std::initializer_list<T> values) {
    return values.begin()[between(0, static_cast<int>(values.size()) - 1)];
  }

 private:
  reference::Random random_;
  Index thrown_ = 0;
};

// Names that the families give their modules.
struct Family {
  std::string name;
  Strings inner;  // modules inside the blocks
  std::string norms;
};

scenario::Layout draw_layout(Dice& dice, bool sp_allowed) {
  scenario::Layout layout;
  do {
    layout = {};
    if (dice.chance(0.45)) layout.ddp = dice.between(1, 4);
    if (dice.chance(0.6)) layout.fsdp = dice.between(1, 5);
    if (dice.chance(0.55)) layout.tp = dice.between(1, 4);
  } while (layout.ranks() > 12);
  layout.sp = layout.tp && sp_allowed && dice.chance(0.5);
  return layout;
}

// Pipeline, context and expert parallelism, and what each needs of the scenario.
void add_further_axes(Dice& dice, const std::string& family, Json& scenario) {
  constexpr int kMostRanks = 24;
  scenario::Layout layout = scenario::Layout::parse(scenario["layouts"][0].get<std::string>());
  Json& model = scenario["model"];
  const auto fitting = [&](int most) { return std::min(dice.between(2, most), kMostRanks / layout.ranks()); };
  if ((family == "llama" || family == "gpt2") && dice.chance(0.55)) {
    layout.pp = fitting(4);
    model["layers"] = std::max(model["layers"].get<int>(), *layout.pp);
    scenario["sharding"]["schedule"] = dice.one_of({"1f1b", "1f1b", "gpipe"});
  }
  if (family != "dit" && dice.chance(0.55)) {
    layout.cp = fitting(3);
    scenario["data"]["sequence"] = 2 * *layout.cp * dice.between(2, 5);
    scenario["sharding"]["attention"] = dice.one_of({"gathered", "ring"});
  }
  if (family == "llama" && dice.chance(0.75)) {
    std::vector<int> divisors;
    for (int size = layout.data_ranks() > 1 ? 2 : 1; size <= std::min(layout.data_ranks(), 6); ++size) {
      if (layout.data_ranks() % size == 0) divisors.push_back(size);
    }
    if (dice.chance(0.85)) layout.ep = divisors[dice.between(0, static_cast<int>(divisors.size()) - 1)];
    const int experts = layout.ep > 1 ? *layout.ep * dice.between(1, 2) : dice.between(2, 6);
    model["experts"] = experts;
    model["top_k"] = std::min(experts, dice.one_of({1, 2, 2, 3}));
    model["aux_loss"] = dice.one_of({0.0, 0.02, 0.02, 0.5});
  }
  scenario["layouts"][0] = layout.name();
}

Json draw_model(Dice& dice, const std::string& family, int tp) {
  const int kv_heads = tp * dice.between(1, 2), head_dim = 2 * dice.between(2, 6);
  const bool llama = family == "llama" || family == "speech_llama";
  const int heads = kv_heads * (llama ? dice.between(1, 2) : 1);
  Json model{{"family", family}, {"heads", heads}, {"dim", heads * head_dim}};
  model["ffn"] = dice.between(8, 96);
  if (family == "dit") {
    model["patch"] = dice.between(2, 3);
    model["single_layers"] = dice.between(1, 2);
  } else {
    model["layers"] = dice.between(1, 4);
    model["vocab"] = dice.between(11, 200);
    model["tied"] = dice.chance(0.4);
    if (dice.chance(0.25)) model["dropout"] = dice.one_of({0.05, 0.1, 0.3});
  }
  if (llama) {
    model["kv_heads"] = kv_heads;
    model["qk_norm"] = dice.chance(0.5);
    model["bias"] = dice.chance(0.4);
  }
  if (family == "llama") model["unused"] = dice.chance(0.15);
  if (dice.chance(0.15)) model["lora"] = {{"rank", dice.between(1, 6)}};
  if (dice.chance(0.08)) model["float8"] = true;
  return model;
}

Json draw_train(Dice& dice, const Family& family, bool trains_everything) {
  Json train{{"steps", dice.between(1, 3)}};
  train["accumulation"] = dice.between(1, 3);
  train["max_norm"] = dice.one_of({0.0, 0.05, 0.5, 100.0});
  train["optimizer"] = dice.one_of({"sgd", "adamw", "adamw", "adam_mini"});
  if (dice.chance(0.3)) train["recompute"] = dice.chance(0.5) ? Json(true) : Json::array({family.inner[0]});
  if (trains_everything && dice.chance(0.2))
    train["freeze"] = Json::array({dice.chance(0.5) ? family.inner[1] : family.norms});
  if (family.name != "dit" && dice.chance(0.25)) train["label_smoothing"] = 0.1;
  if (family.name != "dit" && dice.chance(0.25)) train["loss_chunks"] = dice.between(2, 4);
  if (dice.chance(0.15)) train["common_weights"] = false;
  return train;
}

Json draw_sharding(Dice& dice, const Family& family) {
  Json sharding{{"fsdp", dice.one_of({"per_parameter", "per_parameter", "flat", "flat", "no_shard"})}};
  sharding["reshard_after_forward"] = dice.chance(0.7);
  sharding["bucket_bytes"] = dice.one_of({1, 4096, 1 << 20});
  const int mix = sharding["fsdp"] == "no_shard" ? 0 : dice.between(0, 6);
  if (mix == 1) sharding["units"] = family.inner;
  if (mix == 2) sharding["ddp_modules"] = Json::array({family.inner[0]});
  if (mix == 3) sharding["ignored"] = Json::array({family.norms});
  return sharding;
}

Json draw_precision(Dice& dice, const Family& family) {
  switch (dice.between(0, 13)) {
    case 0: return {{"compute", "bf16"}, {"reduce", "bf16"}};
    case 1: return {{"compute", "bf16"}, {"accumulate", "bf16"}};
    case 2: return {{"compute", "fp32"}, {"autocast", dice.one_of({"bf16", "fp16"})}};
    case 3:
      return {{"compute", "bf16"}, {"overrides", Json::array({{{"module", family.inner[1]}, {"compute", "fp32"}}})}};
    case 4: return "fp16";
    default: return dice.one_of({"fp64", "fp32", "bf16"});
  }
}

}  // namespace

Json scenario_for(const faults::Fault& fault) {
  Json scenario = Json::parse(R"({
    "format": 1,
    "model": {"family": "llama", "dim": 32, "layers": 2, "heads": 4, "ffn": 46, "vocab": 67, "qk_norm": true},
    "data": {"batch": 24, "sequence": 10},
    "train": {"steps": 1},
    "precisions": ["fp64", "fp32", "bf16", "fp16"],
    "layouts": ["single", "ddp=3", "fsdp=4", "ddp=2,fsdp=2", "tp=2", "tp=4,sp", "ddp=2,tp=2", "fsdp=2,tp=2,sp"]
  })");
  // A smaller job has room for few of those, and for none with FSDP or SP.
  if (const auto launcher = find_launcher(); launcher && launcher->processes.value_or(4) < 4) {
    for (const char* layout : {"ddp=2", "fsdp=2", "fsdp=3", "tp=2,sp"}) scenario["layouts"].push_back(layout);
  }
  scenario.merge_patch(Json::parse(fault.example));
  return scenario;
}

Json random_scenario(Index seed) {
  Dice dice(seed);
  const Family llama{"llama", {"*.attn", "*.mlp"}, "*_norm"};
  const Family family = dice.one_of<Family>({llama,
                                             llama,
                                             llama,
                                             {"gpt2", {"*.attn", "*.mlp"}, "*.ln_?"},
                                             {"gpt2", {"*.mlp", "*.attn"}, "*.bias"},
                                             {"speech_llama", {"*.attn", "adapter.up"}, "*_norm"},
                                             {"dit", {"*.attn", "*mlp"}, "*.bias"}});
  const scenario::Layout layout = draw_layout(dice, family.name != "dit");
  Json scenario{{"format", 1}, {"name", fmt::format("random-{}", seed)}, {"seed", seed}, {"layouts", {layout.name()}}};
  scenario["model"] = draw_model(dice, family.name, layout.tensor_ranks());
  scenario["train"] = draw_train(dice, family, !scenario["model"].contains("lora"));
  scenario["data"]["batch"] = layout.data_ranks() * scenario["train"]["accumulation"].get<int>() * dice.between(1, 3);
  scenario["data"]["sequence"] = dice.between(4, 24);
  scenario["data"]["ragged"] = dice.chance(0.8);
  if (layout.fsdp) scenario["sharding"] = draw_sharding(dice, family);
  scenario["precisions"] = Json::array({draw_precision(dice, family)});
  // In any other precision float8's noise can be as large as the gradients, which leaves nothing to judge.
  if (scenario["model"].contains("float8")) scenario["precisions"][0] = "fp64";
  if (dice.chance(0.2)) scenario["capture"]["activations"] = false;
  if (dice.chance(0.6)) add_further_axes(dice, family.name, scenario);
  return scenario;
}

}  // namespace gradparity::run
