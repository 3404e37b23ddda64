#include "harness/bisect/ingredients.h"

namespace gradparity::bisect {
namespace {

using Pointer = Json::json_pointer;
using scenario::Layout;

struct Switch {
  std::string name, pointer;
  Json off;  // null: the key is removed
};

// The model's switches differ from family to family, and are found by their type instead.
const std::vector<Switch>& switches() {
  static const std::vector<Switch> kSwitches{
      {"accumulation", "/train/accumulation", 1},
      {"a second step", "/train/steps", 1},
      {"clipping", "/train/max_norm", 0},
      {"ragged rows", "/data/ragged", false},
      {"frozen weights", "/train/freeze", Json::array()},
      {"recomputation", "/train/recompute", false},
      {"label smoothing", "/train/label_smoothing", 0},
      {"a chunked loss", "/train/loss_chunks", 1},
      {"a loss weight", "/train/loss_weight", 1},
      {"drift between steps", "/train/common_weights", true},
      {"weight decay", "/train/optimizer/weight_decay", 0},
      {"momentum", "/train/optimizer/momentum", 0},
      {"optimizer groups", "/train/optimizer/groups", nullptr},
      {"the FSDP mode", "/sharding/fsdp", "per_parameter"},
      {"custom FSDP units", "/sharding/units", nullptr},
      {"DDP modules", "/sharding/ddp_modules", Json::array()},
      {"ignored parameters", "/sharding/ignored", Json::array()},
      {"not resharding", "/sharding/reshard_after_forward", true},
      {"GPipe", "/sharding/schedule", "1f1b"},
      {"ring attention", "/sharding/attention", "gathered"},
      {"an auxiliary loss", "/model/aux_loss", 0.0},
      {"precision overrides", "/precisions/0/overrides", Json::array()},
      {"autocast", "/precisions/0/autocast", nullptr},
      {"an output dtype", "/precisions/0/output", nullptr},
      {"loss scaling", "/precisions/0/loss_scale", 0},
  };
  return kSwitches;
}

std::vector<Switch> model_switches(const Json& model) {
  std::vector<Switch> found;
  for (const auto& [key, value] : model.items()) {
    const std::string pointer = (Pointer("/model") / key).to_string();
    if (value.is_boolean()) found.push_back({key, pointer, false});
    if (value.is_structured()) found.push_back({key, pointer, nullptr});
    if (key.ends_with("dropout")) found.push_back({key, pointer, 0.0});
  }
  return found;
}

void add(const Switch& option, const Json& scenario, std::vector<Ingredient>& ingredients) {
  const Pointer pointer(option.pointer);
  if (!scenario.contains(pointer) || scenario[pointer] == option.off) return;
  ingredients.push_back({option.name, [pointer, off = option.off](Json& changed) {
                           if (!changed.contains(pointer)) return;
                           changed[pointer] = off;
                           if (off.is_null()) changed[pointer.parent_pointer()].erase(pointer.back());
                         }});
}

void remove_experts(Json& scenario) {
  for (const char* key : {"experts", "top_k", "aux_loss"}) scenario["model"].erase(key);
  Layout layout = layout_of(scenario);
  layout.ep.reset();
  set_layout(scenario, layout);
}

void use_plain_sgd(Json& scenario) {
  Json& optimizer = scenario["train"]["optimizer"];
  optimizer = {{"name", "sgd"}, {"momentum", 0}, {"weight_decay", optimizer.value("weight_decay", 0.0)}};
}

}  // namespace

Layout layout_of(const Json& scenario) { return Layout::parse(scenario.at("layouts").at(0).get<std::string>()); }

void set_layout(Json& scenario, const Layout& layout) { scenario["layouts"] = Json::array({layout.name()}); }

std::string precision_name(const Json& precision) {
  return (precision.is_object() ? precision.at("name") : precision).get<std::string>();
}

std::vector<Ingredient> ingredients_of(const Json& scenario) {
  std::vector<Ingredient> ingredients;
  const auto add_to_layout = [&](const char* name, const std::function<void(Layout&)>& remove) {
    ingredients.push_back({name, [remove](Json& changed) {
                             Layout smaller = layout_of(changed);
                             remove(smaller);
                             smaller.sp = smaller.sp && smaller.tp;
                             if (!smaller.experts_fit()) smaller.ep.reset();
                             set_layout(changed, smaller);
                           }});
  };
  const Layout layout = layout_of(scenario);
  for (const scenario::LayoutAxis& axis : scenario::kLayoutAxes) {
    if (layout.*axis.size) add_to_layout(axis.name, [axis](Layout& smaller) { (smaller.*axis.size).reset(); });
  }
  if (layout.sp) add_to_layout("sp", [](Layout& smaller) { smaller.sp = false; });
  if (scenario.at("model").contains("experts")) ingredients.push_back({"experts", remove_experts});
  for (const Switch& option : model_switches(scenario.at("model"))) add(option, scenario, ingredients);
  for (const Switch& option : switches()) add(option, scenario, ingredients);
  if (const Json& name = scenario.at(Pointer("/train/optimizer/name")); name != "sgd") {
    ingredients.push_back({name.get<std::string>(), use_plain_sgd});
  }
  if (const Json& precision = scenario.at("precisions").at(0); precision != "fp64") {
    add({precision_name(precision), "/precisions/0", "fp64"}, scenario, ingredients);
  }
  return ingredients;
}

}  // namespace gradparity::bisect
