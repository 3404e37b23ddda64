#include "harness/scenario/scenario.h"

namespace gradparity::scenario {
namespace {

Json json_of(const Optimizer& optimizer) {
  Json object{{"name", name_of(optimizer.kind)}, {"lr", optimizer.lr}, {"weight_decay", optimizer.weight_decay}};
  if (optimizer.kind == Optimizer::Kind::sgd) {
    object["momentum"] = optimizer.momentum;
  } else {
    object["betas"] = {optimizer.beta1, optimizer.beta2};
    object["eps"] = optimizer.eps;
  }
  for (const Group& group : optimizer.groups) {
    object["groups"].push_back({{"parameters", group.parameters}, {"by", name_of(group.by)}});
  }
  return object;
}

Json json_of(const Train& train) {
  return {{"steps", train.steps},
          {"accumulation", train.accumulation},
          {"max_norm", train.max_norm},
          {"optimizer", json_of(train.optimizer)},
          {"freeze", train.freeze},
          {"recompute", train.recompute.empty() ? Json(train.recompute_blocks) : Json(train.recompute)},
          {"label_smoothing", train.label_smoothing},
          {"loss_chunks", train.loss_chunks},
          {"loss_weight", train.loss_weight},
          {"common_weights", train.common_weights}};
}

Json json_of(const Sharding& sharding, const std::vector<Layout>& layouts) {
  Json object{{"fsdp", name_of(sharding.fsdp)},
              {"ddp_modules", sharding.ddp_modules},
              {"ignored", sharding.ignored},
              {"reshard_after_forward", sharding.reshard_after_forward},
              {"bucket_bytes", sharding.bucket_bytes}};
  put_if_set(object, "units", sharding.units);
  const auto some_has = [&](auto axis) {
    return std::ranges::any_of(layouts, [&](const Layout& layout) { return (layout.*axis).has_value(); });
  };
  if (some_has(&Layout::pp) || sharding.schedule != Sharding{}.schedule)
    object["schedule"] = kScheduleNames[static_cast<std::size_t>(sharding.schedule)];
  if (some_has(&Layout::cp) || sharding.attention != Sharding{}.attention)
    object["attention"] = kAttentionNames[static_cast<std::size_t>(sharding.attention)];
  return object;
}

Json json_of(const Fault& fault) {
  Json object{{"name", fault.name}};
  put_if_set(object, "parameters", fault.parameters);
  put_if_set(object, "ranks", fault.ranks);
  put_if_set(object, "step", fault.step);
  put_if_set(object, "factor", fault.factor);
  return object;
}

Json json_of(const Expect& expect) {
  Json object{{"verdict", expect.verdict}};
  put_if_set(object, "cause", expect.cause);
  put_if_set(object, "axis", expect.axis);
  put_if_set(object, "factor", expect.factor);
  put_if_set(object, "module", expect.module);
  put_if_set(object, "tensors", expect.tensors);
  put_if_set(object, "step", expect.step);
  return object;
}

}  // namespace

Json to_json(const Scenario& scenario) {
  const Data& data = scenario.data;
  Json object{{"format", kFormat},
              {"model", scenario.model},
              {"data", {{"batch", data.batch}, {"sequence", data.sequence}, {"ragged", data.ragged}}},
              {"train", json_of(scenario.train)},
              {"sharding", json_of(scenario.sharding, scenario.layouts)},
              {"faults", Json::array()},
              {"seed", scenario.seed}};
  put_if_set(object["data"], "file", data.file);
  put_if_set(object, "name", scenario.name);
  put_if_set(object, "description", scenario.description);
  put_if_set(object, "origin", scenario.origin);
  if (scenario.capture.activations) object["capture"]["activations"] = *scenario.capture.activations;
  if (scenario.capture.truth) object["capture"]["truth"] = name_of(*scenario.capture.truth);
  for (const Precision& precision : scenario.precisions) object["precisions"].push_back(precision.to_json());
  for (const Layout& layout : scenario.layouts) object["layouts"].push_back(layout.name());
  for (const Fault& fault : scenario.faults) object["faults"].push_back(json_of(fault));
  if (scenario.expect) object["expect"] = json_of(*scenario.expect);
  return object;
}

}  // namespace gradparity::scenario
