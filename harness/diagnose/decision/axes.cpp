#include <algorithm>
#include <fmt/format.h>
#include <set>

#include "harness/compare/viewed_tensor.h"
#include "harness/diagnose/decision/doubts.h"
#include "harness/diagnose/evidence/terms.h"
#include "harness/noise/margins.h"

namespace gradparity::diagnose::decision {
namespace {

using capture::Step;

// The names of the weights at each index of the axis.
std::map<int, std::set<std::string>> weights_along(const Step& step, std::size_t axis) {
  std::map<int, std::set<std::string>> names;
  for (const std::string& key : step.keys(step.keys(Kind::param).empty() ? Kind::grad : Kind::param)) {
    for (int rank : step.holders(key)) names[step.place(rank)[axis]].insert(key);
  }
  return names;
}

std::size_t count_disagreeing(const Step& step, const std::string& axis) {
  return std::ranges::count_if(step.keys(Kind::param), [&](const std::string& key) {
    return compare::tensor_of(step, key)->spread_along(axis) != 0;
  });
}

// Whether the trace has the op between ranks of the axis, while the model runs.
bool carries(const Step& step, const std::string& op, const std::string& axis) {
  return std::ranges::any_of(step.records(), [&](const capture::Record& record) {
    return record.collectives && std::ranges::any_of(*record.collectives, [&](const Collective& call) {
             return call.op == op && (call.phase == "forward" || call.phase == "loss") &&
                    std::ranges::count(call.axes, axis) > 0;
           });
  });
}

// A tied weight or two is all that stages share.
std::string check_stages(const Step& step, std::size_t axis) {
  const auto names = weights_along(step, axis);
  std::map<std::string, int> stages;
  for (const auto& [stage, own] : names) {
    for (const std::string& key : own) ++stages[key];
  }
  for (const auto& [stage, own] : names) {
    const auto shared = std::ranges::count_if(own, [&](const std::string& key) { return stages[key] > 1; });
    if (shared < 2 || 2 * shared <= std::ssize(own)) continue;
    return fmt::format(
        "most parameters of stage {} on axis {} have the names of another stage's; keep the whole model's names in "
        "each stage, as a ModuleDict does, or give the axis another role",
        stage, step.mesh().axes[axis].name);
  }
  return "";
}

std::string unplaced_experts(const std::string& axis) {
  return fmt::format(
      "the ranks of axis {} exchange tokens and hold different weights under one name, as experts would; give it the "
      "role expert, and each expert its name in the whole model, as a ModuleDict does, or its place, as a DTensor or "
      "the recorder's placement= does",
      axis);
}

std::string check_data(const Step& step, std::size_t axis) {
  const std::string& name = step.mesh().axes[axis].name;
  if (carries(step, "send", name)) {
    const auto names = weights_along(step, axis);
    const auto as_first = [&](const auto& item) { return item.second == names.begin()->second; };
    if (!std::ranges::all_of(names, as_first) || count_disagreeing(step, name) > 0) {
      return fmt::format(
          "nothing says that axis {0} is a pipeline, but its ranks hold different weights and send to each other; "
          "if it is one, give check, watch or record --role {0}=pipeline, or roles= in Python",
          name);
    }
  }
  const auto sums_in_model = [&](const Collective& call) {
    return call.op == "all_reduce" && call.phase == "forward" && call.elements > margin::kLeastAnonymous &&
           std::ranges::count(call.axes, name) > 0;
  };
  const auto& calls = step.first().collectives;
  if (calls && std::ranges::any_of(*calls, sums_in_model) && count_disagreeing(step, name) > 0 &&
      !carries(step, "all_to_all", name)) {
    return fmt::format(
        "the ranks of axis {} hold different weights under one name and add up outputs inside the model, as a tensor "
        "axis does; `gradparity check` with a reference infers the shards' places, and the recorder's placement= "
        "states them",
        name);
  }
  return carries(step, "all_to_all", name) && count_disagreeing(step, name) > 0 ? unplaced_experts(name) : "";
}

// Experts that each rank numbers from 0 look like replicas that disagree, but the other weights' replicas agree.
std::string check_experts(const Step& step, std::size_t axis) {
  const std::string& name = step.mesh().axes[axis].name;
  const auto has_its_place = [&](const std::string& key) {
    std::set<int> places;
    for (const auto& [rank, entry] : step.pieces(key)) places.insert(step.place(rank)[axis]);
    return std::ssize(places) < step.mesh().axes[axis].size || evidence::is_cut(step, key, name);
  };
  const Strings& keys = step.keys(Kind::param);
  if (std::ranges::any_of(keys, has_its_place) || !carries(step, "all_to_all", name)) return "";
  const std::size_t apart = count_disagreeing(step, name);
  return apart == 0 || apart == keys.size() ? "" : unplaced_experts(name);
}

}  // namespace

Doubt misread_axis(const Step& step) {
  for (const std::string& name : step.aborted().empty() ? step.axes() : AxisNames{}) {
    const std::size_t index = *step.mesh().find(name);
    const Axis& axis = step.mesh().axes[index];
    std::string doubt = axis.splits_layers()      ? check_stages(step, index)
                        : axis.role != Role::data ? ""
                        : axis.experts            ? check_experts(step, index)
                                                  : check_data(step, index);
    if (!doubt.empty()) return NoVerdict{Reason::unknown_axis_role, doubt};
  }
  return std::nullopt;
}

}  // namespace gradparity::diagnose::decision
