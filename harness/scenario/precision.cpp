#include "harness/scenario/precision.h"

#include <algorithm>
#include <cctype>

namespace gradparity::scenario {
namespace {

constexpr double kLossScale = 1024;

std::optional<DType> float_named(std::string_view text) {
  std::string word = squeeze(text);
  if (word.starts_with("torch.")) word.erase(0, word.find('.') + 1);
  const auto type = parse_dtype(word);
  return type && is_float(*type) && size_of(*type) > 1 ? type : std::nullopt;
}

std::optional<DType> read_dtype(const Value& value) {
  if (!value) return std::nullopt;
  if (const auto type = float_named(value.string())) return type;
  // PyTorch's short names, which a scenario may also give to precisions of its own.
  for (const auto& [name, type] : {std::pair{"half", DType::fp16}, {"float", DType::fp32}, {"double", DType::fp64}}) {
    if (matches_any({name, fmt::format("torch.{}", name)}, squeeze(value.string()))) return type;
  }
  return parse_dtype(value.choice({"fp64", "fp32", "bf16", "fp16"}));
}

// The name becomes that of a folder of captures.
std::string read_name(const Value& value) {
  std::string name = value.string();
  const auto plain = [](unsigned char letter) { return std::isalnum(letter) != 0; };
  const auto allowed = [&](char letter) { return plain(letter) || letter == '-' || letter == '_' || letter == '+'; };
  if (name.empty() || name.size() > 40 || !plain(name[0]) || !std::ranges::all_of(name, allowed)) {
    value.refuse("give up to 40 letters, digits, -, _ and +, starting with a letter or digit");
  }
  return name;
}

}  // namespace

Precision Precision::of(DType compute) {
  const DType wide = compute == DType::fp64 ? DType::fp64 : DType::fp32;
  return {.name = std::string(name_of(compute)),
          .master = wide,
          .compute = compute,
          .reduce = wide,
          .accumulate = wide,
          .loss_scale = compute == DType::fp16 ? kLossScale : 0};
}

Precision Precision::parse(const Value& value) {
  if (!value) value.refuse(R"(missing; give a name such as "bf16", or an object)");
  if (!value.json().is_object()) return of(*read_dtype(value));
  value.allow({"name", "master", "compute", "reduce", "accumulate", "output", "autocast", "loss_scale", "overrides"});
  const auto master = read_dtype(value["master"]);
  const Precision preset = of(read_dtype(value["compute"]).value_or(master.value_or(DType::fp32)));
  Precision precision = preset;
  precision.master = master.value_or(preset.master);
  precision.reduce = read_dtype(value["reduce"]).value_or(preset.reduce);
  precision.accumulate = read_dtype(value["accumulate"]).value_or(preset.accumulate);
  precision.output = read_dtype(value["output"]);
  precision.autocast = read_dtype(value["autocast"]);
  if (size_of(precision.master) < size_of(DType::fp32) || narrower(precision.master, precision.compute)) {
    value["master"].refuse("give fp32 or fp64, and nothing narrower than \"compute\"");
  }
  if (precision.autocast && (size_of(*precision.autocast) != 2 || precision.compute == DType::fp64)) {
    value["autocast"].refuse("give bf16 or fp16, with a \"compute\" other than fp64, which autocast leaves alone");
  }
  const bool half = precision.compute == DType::fp16 || precision.autocast == DType::fp16;
  precision.loss_scale = value["loss_scale"].number_or(half ? kLossScale : 0, 0, 0x1p64);
  if (precision.loss_scale > 0 && precision.loss_scale < 1) {
    value["loss_scale"].refuse("give at least 1, or 0 for no loss scaler");
  }
  for (const Value& item : value["overrides"].items()) {
    item.allow({"module", "compute", "reduce", "output"});
    const Override& added = precision.overrides.emplace_back(Override{
        item["module"].string(), read_dtype(item["compute"]), read_dtype(item["reduce"]), read_dtype(item["output"])});
    if (!added.compute && !added.reduce && !added.output)
      item.refuse("it changes nothing; give compute, reduce or output");
  }
  if (precision != preset) precision.name += "-custom";
  if (value["name"]) precision.name = read_name(value["name"]);
  if (const auto named = float_named(precision.name); named && precision != of(*named)) {
    value["name"].refuse(fmt::format("\"{}\" stands for other settings; choose another name", precision.name));
  }
  return precision;
}

Policy Precision::policy(std::string_view name, bool block) const {
  Policy policy{compute, reduce, block ? output : std::nullopt};
  for (const Override& rule : overrides) {
    if (!covers(rule.module, name)) continue;
    policy.compute = rule.compute.value_or(policy.compute);
    policy.reduce = rule.reduce.value_or(policy.reduce);
    if (rule.output && matches(rule.module, name)) policy.output = rule.output;
  }
  return policy;
}

Json Precision::to_json() const {
  if (*this == of(compute)) return name;
  Json object{{"name", name}, {"loss_scale", loss_scale}, {"overrides", Json::array()}};
  put_if_set(object, "master", master);
  put_if_set(object, "compute", compute);
  put_if_set(object, "reduce", reduce);
  put_if_set(object, "accumulate", accumulate);
  put_if_set(object, "output", output);
  put_if_set(object, "autocast", autocast);
  for (const Override& rule : overrides) {
    Json& item = object["overrides"].emplace_back(Json{{"module", rule.module}});
    put_if_set(item, "compute", rule.compute);
    put_if_set(item, "reduce", rule.reduce);
    put_if_set(item, "output", rule.output);
  }
  return object;
}

}  // namespace gradparity::scenario
