#include "harness/diagnose/decision/place.h"

#include <algorithm>
#include <fmt/ranges.h>
#include <set>

#include "harness/diagnose/evidence/experts.h"

namespace gradparity::diagnose::decision {
namespace {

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
