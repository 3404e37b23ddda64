#include <algorithm>
#include <numeric>

#include "harness/core/fields.h"
#include "harness/scenario/scenario.h"
#include "harness/scenario/sources.h"

namespace gradparity::scenario {
namespace {

constexpr Index kMostRows = Index{1} << 20, kMostSteps = 1000, kLeastDefaultBatch = 8;

// "Adam-mini" reads as "adam_mini".
template <class Enum>
Enum read_enum(const Value& value, const Strings& names) {
  std::string word = squeeze(value.string_or(""));
  std::ranges::replace(word, '-', '_');
  auto found = std::ranges::find(names, word);
  if (found == names.end()) found = std::ranges::find(names, value.choice(names));
  return static_cast<Enum>(found - names.begin());
}

// The items of a list, or the value alone.
std::vector<Value> one_or_many(const Value& value) {
  return !value || value.json().is_array() ? value.items() : std::vector<Value>{value};
}

std::vector<Value> at_least_one(const Value& value) {
  if (value.json().is_array() && value.json().empty()) {
    value.refuse("the list is empty, so nothing would be checked; add an entry, or remove the key for the defaults");
  }
  return one_or_many(value);
}

Optimizer read_optimizer(const Value& value) {
  Optimizer optimizer;
  if (!value) return optimizer;
  const bool object = value.json().is_object();
  optimizer.kind = read_enum<Optimizer::Kind>(object ? value["name"] : value, kOptimizerNames);
  Strings keys{"name", "lr", "weight_decay"};
  if (optimizer.kind == Optimizer::Kind::sgd) {
    // Clipped gradients are small, and an update must stand clear of the weights' rounding.
    optimizer.lr = 0.5;
    optimizer.weight_decay = 0;
    keys.emplace_back("momentum");
  } else {
    keys.insert(keys.end(), {"betas", "eps"});
    if (optimizer.kind == Optimizer::Kind::adam_mini) keys.emplace_back("groups");
  }
  if (!object) return optimizer;
  value.allow(keys);
  constexpr double kBelowOne = 0.999999;
  optimizer.lr = value["lr"].number_or(optimizer.lr, 0, 100);
  optimizer.momentum = value["momentum"].number_or(optimizer.momentum, 0, kBelowOne);
  optimizer.eps = value["eps"].number_or(optimizer.eps, 1e-30, 1);
  optimizer.weight_decay = value["weight_decay"].number_or(optimizer.weight_decay, 0, 100);
  if (value["betas"]) {
    const std::vector<Value> betas = value["betas"].items();
    if (betas.size() != 2) value["betas"].refuse("give two numbers, as in [0.9, 0.95]");
    optimizer.beta1 = betas[0].number(0, kBelowOne);
    optimizer.beta2 = betas[1].number(0, kBelowOne);
  }
  for (const Value& item : value["groups"].items()) {
    item.allow({"parameters", "by"});
    optimizer.groups.push_back({item["parameters"].string(), read_enum<Grouping>(item["by"], kGroupingNames)});
  }
  return optimizer;
}

Train read_train(const Value& value) {
  value.allow({"steps", "accumulation", "max_norm", "optimizer", "freeze", "recompute", "label_smoothing",
               "loss_chunks", "loss_weight", "common_weights"});
  Train train;
  train.steps = value["steps"].integer_or(train.steps, 1, kMostSteps);
  train.accumulation = value["accumulation"].integer_or(train.accumulation, 1, 1024);
  if (value.json().contains("max_norm") && !value["max_norm"]) {
    value["max_norm"].refuse("null is ambiguous here; give 0 for no clipping, or remove the key for the default");
  }
  train.max_norm = value["max_norm"].number_or(train.max_norm, 0, 1e30);
  train.optimizer = read_optimizer(value["optimizer"]);
  train.freeze = value["freeze"].strings();
  if (value["recompute"].json().is_boolean()) {
    train.recompute_blocks = value["recompute"].boolean();
  } else {
    train.recompute = value["recompute"].strings();
  }
  train.label_smoothing = value["label_smoothing"].number_or(train.label_smoothing, 0, 1);
  train.loss_chunks = value["loss_chunks"].integer_or(train.loss_chunks, 1, 1024);
  train.loss_weight = value["loss_weight"].number_or(train.loss_weight, 1e-12, 1e12);
  train.common_weights = value["common_weights"].boolean_or(train.common_weights);
  return train;
}

Sharding read_sharding(const Value& value) {
  value.allow(
      {"fsdp", "units", "ddp_modules", "ignored", "reshard_after_forward", "bucket_bytes", "schedule", "attention"});
  Sharding sharding;
  if (value["fsdp"]) sharding.fsdp = read_enum<Sharding::Fsdp>(value["fsdp"], kFsdpNames);
  if (value["units"]) sharding.units = value["units"].strings();
  sharding.ddp_modules = value["ddp_modules"].strings();
  sharding.ignored = value["ignored"].strings();
  sharding.reshard_after_forward = value["reshard_after_forward"].boolean_or(sharding.reshard_after_forward);
  sharding.bucket_bytes = value["bucket_bytes"].integer_or(sharding.bucket_bytes, 1, Index{1} << 40);
  if (value["schedule"]) sharding.schedule = read_enum<Sharding::Schedule>(value["schedule"], kScheduleNames);
  if (value["attention"]) sharding.attention = read_enum<Sharding::Attention>(value["attention"], kAttentionNames);
  return sharding;
}

std::optional<int> read_step(const Value& value, const Train& train) {
  if (!value) return std::nullopt;
  const Index step = value.integer(0);
  if (step >= train.steps) {
    value.refuse(fmt::format("step {} never runs, as steps count from 0 and train.steps is {}; give an earlier one",
                             step, train.steps));
  }
  return step;
}

std::optional<double> read_factor(const Value& value) {
  return value ? std::optional(value.number(-1e30, 1e30)) : std::nullopt;
}

Fault read_fault(const Value& value, const Train& train) {
  if (!value.json().is_object()) return {.name = squeeze(value.string())};
  value.allow({"name", "parameters", "ranks", "step", "factor"});
  Fault fault{.name = squeeze(value["name"].string()),
              .parameters = value["parameters"].strings(),
              .step = read_step(value["step"], train),
              .factor = read_factor(value["factor"])};
  for (const Value& rank : one_or_many(value["ranks"])) fault.ranks.push_back(rank.integer(0, kMostRanks - 1));
  return fault;
}

std::optional<Expect> read_expect(const Value& value, const Train& train) {
  if (!value) return std::nullopt;
  const Strings verdicts{"pass", "fail", "inconclusive"};
  if (value.json().is_string()) return Expect{.verdict = value.choice(verdicts)};
  value.allow({"verdict", "cause", "axis", "factor", "module", "tensors", "step"});
  Expect expect{.verdict = value["cause"] && !value["verdict"] ? "fail" : value["verdict"].choice(verdicts),
                .cause = squeeze(value["cause"].string_or("")),
                .axis = squeeze(value["axis"].string_or("")),
                .factor = read_factor(value["factor"]),
                .module = value["module"].string_or(""),
                .tensors = value["tensors"].strings(),
                .step = read_step(value["step"], train)};
  for (const std::string& key : value.keys()) {
    if (expect.verdict != "fail" && key != "verdict" && value[key]) {
      value[key].refuse("only a failure has a finding; remove this, or expect the verdict \"fail\"");
    }
  }
  return expect;
}

std::vector<Precision> read_precisions(const Value& value, const Strings& flags) {
  std::vector<Precision> written, chosen;
  const auto add = [](std::vector<Precision>& list, const Precision& precision, const Value& place) {
    const auto same = std::ranges::find(list, precision.name, &Precision::name);
    if (same == list.end()) return list.push_back(precision);
    if (*same != precision) {
      place.refuse(fmt::format("an earlier precision is also called \"{}\"; give each a \"name\"", precision.name));
    }
  };
  for (const Value& item : flags.empty() ? at_least_one(value) : one_or_many(value)) {
    add(written, Precision::parse(item), item);
  }
  for (const std::string& flag : flags) {
    const Json text = flag;
    const Value place(text, "--precision");
    const auto own = std::ranges::find(written, flag, &Precision::name);
    add(chosen, own == written.end() ? Precision::parse(place) : *own, place);
  }
  if (!chosen.empty()) return chosen;
  if (!written.empty()) return written;
  return {Precision::of(DType::fp64), Precision::of(DType::fp32), Precision::of(DType::bf16)};
}

std::vector<Layout> read_layouts(const Value& value, const Strings& flags) {
  std::vector<Layout> layouts;
  const auto add = [&](const Layout& layout) {
    if (std::ranges::find(layouts, layout) == layouts.end()) layouts.push_back(layout);
  };
  for (const std::string& flag : flags) add(Layout::parse(flag, "--layout"));
  if (!flags.empty()) return layouts;
  const std::string list = value.where();
  int index = 0;
  for (const Value& item : at_least_one(value))
    add(Layout::parse(item.string(), value.is_array() ? fmt::format("{}[{}]", list, index++) : list));
  return layouts;
}

// Needs the scenario's layouts and accumulation.
void read_data(const Value& given, Scenario& scenario, int ranks) {
  const bool file_alone = given.json().is_string();
  const Json none;
  const Value value = file_alone ? Value(none, given.where()) : given, file = file_alone ? given : given["file"];
  value.allow({"batch", "sequence", "ragged", "file"});
  Data& data = scenario.data;
  data.file = file.string_or("");
  if (file && data.file.empty()) file.refuse("it is empty; name a file of token ids, or remove it for random ones");
  data.sequence = value["sequence"].integer_or(data.sequence, 1, kMostRows);
  data.ragged = value["ragged"].boolean_or(data.ragged);

  const Index accumulation = scenario.train.accumulation;
  Index unit = scenario.layouts.empty() ? ranks * accumulation : accumulation;
  for (const Layout& layout : scenario.layouts.empty() ? default_layouts() : scenario.layouts) {
    unit = std::lcm(unit, layout.data_ranks() * accumulation);
    if (unit > kMostRows) {
      value["batch"].refuse(fmt::format(
          "no batch of up to {} samples divides among all these layouts; put them in separate scenarios", kMostRows));
    }
  }
  const auto round_up = [&](Index rows) { return (rows + unit - 1) / unit * unit; };
  data.batch = value["batch"].integer_or(round_up(kLeastDefaultBatch), 1, kMostRows);
  for (const Layout& layout : scenario.layouts.empty() ? std::vector<Layout>(1) : scenario.layouts) {
    if (scenario.batch_fits(layout)) continue;
    value["batch"].refuse(fmt::format(
        "{} samples don't divide among the {} of layout {} times a train.accumulation of {}; give {}, or leave it out",
        data.batch, counted(layout.data_ranks(), "data rank"), layout.name(), accumulation, round_up(data.batch)));
  }
}

Capture read_capture(const Value& value, const std::vector<Precision>& precisions) {
  value.allow({"activations", "truth"});
  Capture capture;
  if (value["activations"]) capture.activations = value["activations"].boolean();
  if (value["truth"]) capture.truth = parse_dtype(value["truth"].choice({"fp64", "fp32"}));
  if (capture.truth == DType::fp32 && !std::ranges::all_of(precisions, allows_fp32_truth))
    value["truth"].refuse("a precision has fp64, which is finer than this; remove one of the two");
  return capture;
}

void check_format(const Value& format) {
  if (format.integer_or(kFormat, 1, Value::kLargest) > kFormat) {
    format.refuse(fmt::format("this version reads format {}; install a newer gradparity", kFormat));
  }
}

}  // namespace

bool allows_fp32_truth(const Precision& precision) {
  const auto in_fp64 = [](const Override& rule) { return rule.compute == DType::fp64; };
  return precision.master == DType::fp32 && std::ranges::none_of(precision.overrides, in_fp64);
}

Scenario parse_scenario(const Json& json, const Path& source, const Flags& flags) {
  Scenario scenario{.source = source};
  Value root(json, scenario.where());
  check_format(root["format"]);
  if (root["runs"]) {
    if (!root["scenario"]) root.refuse("this report holds no scenario to repeat; give one that `run` wrote");
    root = root["scenario"];
    check_format(root["format"]);
  }
  root.allow({"$schema", "format", "name", "description", "origin", "model", "data", "train", "sharding", "capture",
              "precisions", "layouts", "faults", "expect", "seed"});
  scenario.name = root["name"].string_or(source.stem().string());
  scenario.description = root["description"].string_or("");
  scenario.origin = root["origin"].string_or("");
  scenario.model = root["model"].json();
  if (!scenario.model.is_object()) {
    root["model"].refuse(R"(give an object such as {"family": "llama"} or {"checkpoint": "DIR"})");
  }
  if (flags.layers) scenario.model["layers"] = *flags.layers;
  scenario.train = read_train(root["train"]);
  scenario.sharding = read_sharding(root["sharding"]);
  scenario.precisions = read_precisions(root["precisions"], flags.precisions);
  scenario.capture = read_capture(root["capture"], scenario.precisions);
  scenario.layouts = read_layouts(root["layouts"], flags.layouts);
  read_data(root["data"], scenario, flags.ranks);
  // A flag's path starts in the working folder, and a scenario's beside it.
  if (!flags.data.empty()) scenario.data.file = std::filesystem::absolute(flags.data).string();
  for (const std::string& name : flags.faults) scenario.faults.push_back({.name = squeeze(name)});
  if (flags.faults.empty()) {
    for (const Value& item : one_or_many(root["faults"])) scenario.faults.push_back(read_fault(item, scenario.train));
  }
  scenario.expect = read_expect(root["expect"], scenario.train);
  const Json seed = flags.seed.value_or(0);
  scenario.seed = (flags.seed ? Value(seed, "--seed") : root["seed"]).integer_or(0, 0, Value::kLargest);
  return scenario;
}

Scenario read_scenario(const Path& path, const Flags& flags) {
  return parse_scenario(scenario_at(path), source_of(path), flags);
}

}  // namespace gradparity::scenario
