#include "reference/families/families.h"

#include <algorithm>

#include "harness/core/error.h"
#include "harness/core/text.h"
#include "reference/families/llama.h"
#include "reference/optimizer.h"

namespace gradparity::reference {
namespace {

using scenario::Scenario;

std::map<std::string, Family>& families() {
  static std::map<std::string, Family> known{
      {"llama", make_llama}, {"gpt2", make_gpt2}, {"speech_llama", make_speech_llama}, {"dit", make_dit}};
  return known;
}

template <class Map>
Strings keys_of(const Map& map) {
  Strings keys;
  for (const auto& entry : map) keys.push_back(entry.first);
  return keys;
}

// A pattern that fits nothing would switch a feature off in silence.
void check_patterns(const std::string& where, const Strings& patterns, const Strings& names, std::string_view noun,
                    bool (*fits)(std::string_view, std::string_view)) {
  for (const std::string& pattern : patterns) {
    if (std::ranges::any_of(names, [&](const std::string& name) { return fits(pattern, name); })) continue;
    throw InputError("{}: the pattern \"{}\" fits no {} of this model; {}", where, pattern.substr(0, 100), noun,
                     suggest(pattern, names));
  }
}

// The patterns of the linears that an option applies to: by default those in the blocks.
Strings read_targets(const Value& value, const Blueprint& blueprint) {
  if (!value || value.json().is_boolean()) return {};
  Strings targets = value.strings();
  if (targets.empty()) value.refuse("the list is empty; name some linears, or leave it out");
  check_patterns(value.where(), targets, keys_of(blueprint.linears()), "linear layer", covers);
  return targets;
}

bool switched_on(const Value& value) { return value && value.json() != false; }

void apply_common_options(const Value& model, Blueprint& blueprint) {
  if (switched_on(model["lora"])) {
    const Json defaults = Json::object();
    const Value lora = model["lora"].json() == true ? Value(defaults, model["lora"].where()) : model["lora"];
    lora.allow({"rank", "alpha", "targets"});
    const Index rank = lora["rank"].integer_or(4, 1, 4096);
    const double alpha = lora["alpha"].number_or(2.0 * rank, 1e-6, 1e6);
    const Strings targets = read_targets(lora["targets"], blueprint);
    blueprint.add_lora(targets.empty() ? blueprint.blocks : targets, rank, alpha);
    blueprint.options["lora"] = {{"rank", rank}, {"alpha", alpha}};
    if (!targets.empty()) blueprint.options["lora"]["targets"] = targets;
  }
  if (switched_on(model["float8"])) {
    const Strings targets = read_targets(model["float8"], blueprint);
    blueprint.use_float8(targets.empty() ? blueprint.blocks : targets);
    blueprint.options["float8"] = targets.empty() ? Json(true) : Json(targets);
  }
}

std::string type_of(const Checkpoint& checkpoint) {
  const Value type = checkpoint.config()["model_type"];
  Strings known = llama_types();
  known.emplace_back("gpt2");
  if (std::ranges::count(known, squeeze(type.string())) == 0) {
    type.refuse(fmt::format("unknown value \"{}\": the engine has {}; for any other model, {}",
                            type.string().substr(0, 60), in_words(known), kUseCheck));
  }
  return squeeze(type.string());
}

void check_fit(const Blueprint& blueprint, const Scenario& scenario) {
  const auto at = [&](std::string_view field) { return fmt::format("{}: {}", scenario.where(), field); };
  Strings parameters;
  bool trains = false;
  for (const Parameter& parameter : blueprint.parameters()) {
    parameters.push_back(parameter.name);
    if (!parameter.trainable) continue;
    trains = trains || !parameter.module.empty();
    blocks_of(scenario, parameter);
  }
  const scenario::Train& train = scenario.train;
  const scenario::Sharding& sharding = scenario.sharding;
  check_patterns(at("train.freeze"), train.freeze, parameters, "parameter", covers);
  check_patterns(at("train.recompute"), train.recompute, blueprint.modules, "module", matches);
  check_patterns(at("sharding.units"), sharding.units.value_or(Strings{}), blueprint.modules, "module", matches);
  check_patterns(at("sharding.ddp_modules"), sharding.ddp_modules, blueprint.modules, "module", matches);
  check_patterns(at("sharding.ignored"), sharding.ignored, parameters, "parameter", covers);
  for (const scenario::Group& group : train.optimizer.groups) {
    check_patterns(at("train.optimizer.groups"), {group.parameters}, parameters, "parameter", covers);
  }
  for (const scenario::Precision& precision : scenario.precisions) {
    for (const scenario::Override& rule : precision.overrides) {
      check_patterns(at("precisions: overrides"), {rule.module}, blueprint.modules, "module",
                     rule.output ? matches : covers);
    }
  }
  if (!trains) throw InputError("{}: no parameter is left to train; freeze fewer", at("train.freeze"));
  if (!blueprint.language && (train.label_smoothing > 0 || train.loss_chunks > 1)) {
    throw InputError("{}: this model's loss is not a cross-entropy; remove the option",
                     at(train.loss_chunks > 1 ? "train.loss_chunks" : "train.label_smoothing"));
  }
  for (const scenario::Layout& layout : scenario.layouts) {
    if (const auto obstacle = blueprint.obstacle(layout, scenario.data)) throw InputError("{}", at(*obstacle));
  }
}

}  // namespace

double Loadable::checkpoint_dropout(const Value& model, const std::string& key, double fallback) {
  const double own = checkpoint_->config()[key].number_or(fallback, 0, Options::kMostDropout);
  const double used = model["dropout"].number_or(own, 0, Options::kMostDropout);
  if (model["dropout"]) blueprint_.options["dropout"] = used;
  if (used != own) {
    notes_.push_back(fmt::format("the checkpoint's {} of {:g} is replaced by {:g}", key, own, used));
  } else if (used > 0) {
    notes_.push_back(
        fmt::format("the checkpoint's {} of {:g} is on, with masks that depend on position alone", key, own));
  }
  return used;
}

Index Loadable::checkpoint_layers(const Value& model, const std::string& key, const std::string& list,
                                  Strings& leftovers) {
  const Index all = checkpoint_->config()[key].integer(1, Options::kMostLayers);
  const Index kept = blueprint_.options["layers"] = model["layers"].integer_or(all, 1, all);
  for (Index layer = kept; layer < all; ++layer) leftovers.push_back(fmt::format("*{}.{}.*", list, layer));
  if (kept < all) notes_.push_back(fmt::format("the model is cut to the first {} of its {} layers", kept, all));
  return kept;
}

void register_family(const std::string& name, Family family) { families()[squeeze(name)] = std::move(family); }

std::unique_ptr<Model> make_model(const Scenario& scenario) {
  const Json document{{"model", scenario.model}};
  const Value options = Value(document, scenario.where())["model"];
  std::unique_ptr<Model> model;
  std::string family;
  if (options["checkpoint"]) {
    options.allow({"checkpoint", "family", "layers", "dropout", "lora", "float8"});
    Checkpoint checkpoint(options, scenario);
    const std::string name = checkpoint.name();
    Strings notes = checkpoint.notes();
    for (const std::string& named : checkpoint.config()["architectures"].strings()) {
      if (!matches_any({"*ForCausalLM", "*LMHeadModel"}, named))
        notes.push_back(fmt::format(
            "the config names a {}, and the engine runs it as a causal language model; for its own head and loss, {}",
            named.substr(0, 60), kUseCheck));
    }
    family = type_of(checkpoint);
    if (squeeze(options["family"].string_or(family)) != family) {
      options["family"].refuse(fmt::format("the checkpoint is a {}; remove this key", family));
    }
    model = (family == "gpt2" ? load_gpt2 : load_llama)(std::move(checkpoint), options, scenario);
    model->blueprint_.options["checkpoint"] = name;
    model->notes_.insert(model->notes_.begin(), notes.begin(), notes.end());
  } else {
    // A misspelt "family" or "checkpoint" is best reported as that.
    for (const std::string& key : options["family"] ? Strings{} : options.keys()) {
      const Strings meant{"fam*", "*mily", "check*", "*point", "config*", "*path", "*type", "hub*", "repo*"};
      if (!matches_any(meant, squeeze(key)) || !options[key]) continue;
      options[key].refuse("unknown key; " + suggest(key, {"family", "checkpoint"}));
    }
    family = options["family"].choice(keys_of(families()));
    model = families().at(family)(options, scenario);
  }
  Blueprint& blueprint = model->blueprint_;
  blueprint.options["family"] = family;
  apply_common_options(options, blueprint);
  blueprint.freeze(scenario.train.freeze);
  check_fit(blueprint, scenario);
  if (!scenario.data.file.empty()) model->read_text(scenario);
  return model;
}

}  // namespace gradparity::reference
