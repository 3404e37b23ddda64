#include <algorithm>
#include <fmt/format.h>
#include <fmt/ranges.h>
#include <set>

#include "harness/diagnose/decision/root_cause.h"
#include "harness/diagnose/evidence/optimizers.h"
#include "harness/diagnose/evidence/terms.h"
#include "harness/diagnose/rules/shared/wording.h"
#include "harness/diagnose/trace.h"

namespace gradparity::diagnose::decision {
namespace {

using capture::Kind;
using capture::Step;

struct Line {
  std::string at, does;
};
using Found = std::optional<Line>;

std::string verb_of(const Collective& call) {
  static const std::map<std::string, std::string> kVerbs{
      {"all_reduce", "all-reduces"}, {"reduce_scatter", "reduce-scatters"}, {"all_gather", "all-gathers"}};
  return kVerbs.contains(call.op) ? kVerbs.at(call.op) : "calls " + call.op + " on";
}

// The rank to read: one at fault, or else one that holds the first tensor.
const capture::Record& witness_of(const Finding& finding, const Step& step) {
  if (finding.rank) return step.records()[*finding.rank];
  if (!finding.ranks.empty()) return step.records()[finding.ranks[0]];
  const bool held = !finding.tensors.empty() && !step.pieces(finding.tensors[0]).empty();
  return step.records()[held ? step.pieces(finding.tensors[0])[0].rank : 0];
}

// The last call outside the backward pass that reduced the first of the gradients, or else the last of any.
const Collective* last_reduction(const Finding& finding, const Step& step, bool by_hand) {
  const capture::Record& record = witness_of(finding, step);
  if (!record.collectives || finding.tensors.empty()) return nullptr;
  const Collective* last = nullptr;
  for (const Collective& call : *record.collectives) {
    const bool in_part_of_an_axis = call.group > 1 && call.op == "all_reduce";
    if (call.at.empty() || !(reduces_gradients(call, step.mesh()) || in_part_of_an_axis) ||
        (by_hand && call.phase != "sync"))
      continue;
    if (std::ranges::count(call.keys, finding.tensors[0]) > 0) last = &call;
  }
  return last;
}

Found reduced_again(const Finding& finding, const Step& step) {
  const Collective* call = last_reduction(finding, step, false);
  return call == nullptr ? Found() : Line{call->at, verb_of(*call) + " these gradients again"};
}

// Of several lines that change them, none is more to blame than another, so the others are named too.
Found changed(const Finding& finding, const Step& step) {
  if (finding.tensors.empty() || capture::kind(finding.tensors[0]) != Kind::grad) return std::nullopt;
  Found found;
  std::set<std::string> seen;
  for (const auto& [op, at, keys] : witness_of(finding, step).changes) {
    if (op == "clip" || std::ranges::count(keys, finding.tensors[0]) == 0 || !seen.insert(at).second) continue;
    if (found) {
      found->does += fmt::format(", and {} with {}", at, op);
    } else {
      found = Line{at, "changes these gradients in place with " + op};
    }
  }
  const Collective* call = found ? nullptr : last_reduction(finding, step, true);
  if (call == nullptr) return found;
  return Line{call->at, fmt::format("{} these gradients{}", verb_of(*call),
                                    call->reduce.empty()
                                        ? ""
                                        : " to their " + std::string(call->reduce == "avg" ? "mean" : call->reduce))};
}

Found clipped(const Finding& finding, const Step& step) {
  const std::vector<capture::Change>& changes = witness_of(finding, step).changes;
  const auto clip = std::ranges::find(changes, "clip", &capture::Change::op);
  return clip == changes.end() ? Found() : Line{clip->at, "clips the gradients"};
}

Found marked(const Finding& finding, const Step& step, const char* kind, const char* does) {
  const auto& lines = witness_of(finding, step).lines;
  return lines.contains(kind) ? Line{lines.at(kind), does} : Found();
}

// A clip among the microbatches gives the earlier ones another weight.
Found changed_between(const Finding& finding, const Step& step) {
  const Found clip = marked(finding, step, "early_clip", "clips the gradients before the step's last microbatch");
  return clip ? clip : changed(finding, step);
}

Found unsynced(const Finding& finding, const Step& step) {
  if (Found call = marked(finding, step, "bypass", "calls the model without its wrapper, which then reduces nothing"))
    return call;
  if (Found clip =
          marked(finding, step, "clip_before_sync", "clips each rank's own gradients, before they are reduced"))
    return clip;
  const Collective* call = last_reduction(finding, step, false);
  if (call == nullptr || !finding.axis || std::ranges::count(call->axes, *finding.axis) > 0) return std::nullopt;
  return Line{call->at,
              fmt::format("{} these gradients over {}, which leaves out axis {}", verb_of(*call),
                          call->group ? counted(*call->group, "rank") : rules::name_axes(call->axes), *finding.axis)};
}

// The ranks of a tensor axis must draw alike for what they all compute.
Found drawn(const Finding& /*finding*/, const Step& step) {
  const AxisNames axes = step.axes(Role::tensor);
  for (const capture::Record& record : step.records()) {
    const auto &own = record.lines, &first = step.records()[step.leader(record.rank, axes)].lines;
    if (own.contains("draw") && own.contains("draw_state") && first.contains("draw_state") &&
        own.at("draw_state") != first.at("draw_state"))
      return Line{own.at("draw"), "draws other random numbers on each rank of " + rules::name_axes(axes)};
  }
  return std::nullopt;
}

Found stepped(const Finding& finding, const Step& step) {
  for (const auto& [op, at, keys] : witness_of(finding, step).changes) {
    if (!finding.tensors.empty() && std::ranges::count(keys, finding.tensors[0]) > 0)
      return Line{at, "changes these weights in place with " + op};
  }
  const evidence::Optimizers optimizers(step);
  const auto* group = finding.tensors.empty() ? nullptr : optimizers.group_of(capture::name_in(finding.tensors[0]));
  return group == nullptr || group->at.empty() ? Found()
                                               : Line{group->at, "steps their optimizer, " + group->optimizer};
}

// The finding's own calls are the evidence.
Found called(const Finding& finding, const Step& /*step*/) {
  const auto is_blamed = [&](const Witness& one) {
    return one.call.group || (finding.rank && one.ranks == std::vector{*finding.rank});
  };
  auto witness = std::ranges::find_if(finding.collectives, is_blamed);
  if (witness == finding.collectives.end()) witness = finding.collectives.begin();
  if (witness == finding.collectives.end() || witness->call.at.empty()) return std::nullopt;
  if (const auto ranks = witness->call.group)
    return Line{witness->call.at, fmt::format("calls {} over only {} ranks", witness->call.op, *ranks)};
  if (finding.cause == Cause::loss_computation)
    return Line{witness->call.at, "makes a collective that the loss may depend on"};
  return Line{witness->call.at, fmt::format("calls {} on {}", witness->call.op, list_ranks(witness->ranks))};
}

using capture::Step;

bool is_blamed(const Finding& finding, int rank) {
  return finding.rank ? rank == finding.rank : finding.ranks.empty() || std::ranges::count(finding.ranks, rank) > 0;
}

void name_stage(Finding& finding, const Step& step, std::size_t axis) {
  std::set<int> stages;
  for (const std::string& key : finding.tensors) {
    for (const auto& [rank, entry] : step.pieces(key)) {
      if (is_blamed(finding, rank)) stages.insert(step.place(rank)[axis]);
    }
  }
  if (stages.size() != 1) return;
  finding.pipeline_stage = *stages.begin();
  finding.notes.push_back(fmt::format("this is on stage {} of axis {}", *stages.begin(), step.mesh().axes[axis].name));
}

void name_experts(Finding& finding, const Step& step, std::size_t axis) {
  const auto dealt = [&](const std::string& key) { return evidence::is_split_by_expert(step, key, axis); };
  if (finding.tensors.empty() || !std::ranges::all_of(finding.tensors, dealt)) return;
  const std::string& name = step.mesh().axes[axis].name;
  if (!finding.axis) finding.axis = name;
  std::set<int> experts;
  for (const auto& [rank, entry] : step.pieces(finding.tensors[0])) {
    const bool stacked = !entry->empty() && !entry->flat && entry->shape.size() > 2;
    if (!stacked || !is_blamed(finding, rank) || (!finding.rank && finding.ranks.empty())) continue;
    for (Index i = 0; i < entry->box.extent[0]; ++i) experts.insert(static_cast<int>(entry->box.offset[0] + i));
  }
  finding.experts.assign(experts.begin(), experts.end());
  finding.notes.push_back(fmt::format("all are parameters of experts{}{}, which are sharded over axis {}",
                                      experts.empty() ? "" : " ", fmt::join(experts, ", "), name));
}

}  // namespace

void point_at_line(Finding& finding, const Step& step) {
  static const std::map<Cause, Found (*)(const Finding&, const Step&)> kByCause{
      {Cause::double_reduction, reduced_again},
      {Cause::wrong_scale, changed_between},
      {Cause::wrong_accumulation, changed_between},
      {Cause::missing_gradient, changed},
      {Cause::unexplained, changed_between},
      {Cause::missing_sync, unsynced},
      {Cause::forward_divergence, drawn},
      {Cause::non_finite, changed},
      {Cause::wrong_clip_norm, clipped},
      {Cause::wrong_update, stepped},
      {Cause::not_updated, stepped},
      {Cause::collective_mismatch, called},
      {Cause::loss_computation, called}};
  for (const capture::Record& record : step.records()) {
    if (finding.module && record.classes.contains(*finding.module))
      finding.module_class = record.classes.at(*finding.module);
  }
  const auto finder = kByCause.find(finding.cause.known().value());
  const Found line = finder == kByCause.end() || !finding.source.empty() ? Found() : finder->second(finding, step);
  if (!line) return;
  finding.source = line->at;
  finding.notes.insert(finding.notes.begin(), line->at + " " + line->does);
}

void place_in_model(Finding& finding, const Step& step) {
  for (const std::string& name : step.axes(&Axis::splits_model)) {
    const std::size_t axis = *step.mesh().find(name);
    if (step.mesh().axes[axis].splits_layers()) {
      if (!finding.pipeline_stage) name_stage(finding, step, axis);
    } else if (finding.experts.empty()) {
      name_experts(finding, step, axis);
    }
  }
}

}  // namespace gradparity::diagnose::decision
