#include "harness/diagnose/inspect.h"

#include <algorithm>

#include "harness/diagnose/root_cause.h"
#include "harness/diagnose/rules.h"
#include "harness/diagnose/wording.h"

namespace gradparity::diagnose {
namespace {

// How a key is laid out along one axis, from the ranks that differ on that axis alone.
std::string placement_along(const Step& step, const std::string& key, const Axis& axis) {
  const auto& pieces = step.pieces(key);
  const capture::Entry& first = *pieces[0].entry;
  if (const auto how = first.partial.find(axis.name); how != first.partial.end()) {
    return how->second == capture::Partial::sum ? "partial sum" : "partial mean";
  }
  if (axis.role == Role::data && (first.row_dim || key.starts_with("microbatch_"))) return "rows";
  std::set<int> seen{pieces[0].rank};
  for (const auto& [rank, entry] : pieces) {
    if (entry->empty() || step.leader(rank, {axis.name}) != step.leader(pieces[0].rank, {axis.name}) ||
        !seen.insert(rank).second)
      continue;
    const auto cut = std::ranges::mismatch(first.box.offset, entry->box.offset).in1;
    if (cut != first.box.offset.end()) return fmt::format("dim {}", cut - first.box.offset.begin());
    if (entry->flat != first.flat) return "flat";
  }
  return std::ssize(seen) == axis.size ? "replicated" : fmt::format("on {} of {}", seen.size(), axis.size);
}

std::string placement_of(const Step& step, const std::string& key) {
  Strings parts;
  for (const Axis& axis : step.mesh().axes) {
    if (axis.size > 1) parts.push_back(fmt::format("{}: {}", axis.name, placement_along(step, key, axis)));
  }
  return parts.empty() ? "whole" : fmt::format("{}", fmt::join(parts, ", "));
}

std::string stage_of(const std::string& key) {
  static const std::map<std::string, std::string> kStageOfKind{
      {"input", "data"},          {"activation", "forward"}, {"loss", "loss"},          {"activation_grad", "backward"},
      {"input_grad", "backward"}, {"grad", "gradients"},     {"grad_norm", "clipping"}, {"clipped", "clipping"},
      {"updated", "update"}};
  const auto found = kStageOfKind.find(capture::kind_of(key));
  return found == kStageOfKind.end() ? "state" : found->second;
}

// With no reference, nothing shows what the replicas should have held, so the cause is open after the first step.
Finding disagreement(const Step& step, const Strings& keys, const std::string& axis) {
  const bool initial = stage_of(keys[0]) == "state" && step.number() == 0;
  Finding finding{.cause = initial ? "initial_state" : "unexplained", .tensors = keys, .axis = axis};
  finding.message = fmt::format("the replicas of {} disagree along axis {}", counted(keys.size(), "tensor"), axis);
  if (!initial) finding.help = "this is what a missing sync looks like; diff against a single-device run to confirm it";
  return complete(std::move(finding), step, stage_of(keys[0]));
}

}  // namespace

StepSummary inspect(const Step& step) {
  StepSummary summary{.step = step.number()};
  for (const capture::Record& record : step.records())
    summary.collectives += record.collectives ? std::ssize(*record.collectives) : 0;
  const bool skipped = std::ssize(step.skipped()) == step.ranks();
  const double noise = compare::dtype_bound(compare::rounding_of(step).compute, step.keys("grad").size()) / 2;
  // Replicas that get the same gradients, bit for bit, have no rounding to drift apart by.
  const bool in_lockstep = std::ranges::all_of(
      step.keys("grad"), [&](const std::string& key) { return TensorView(step, key).distinct_copies().size() == 1; });
  rules::Answer overflow;
  std::map<std::pair<std::string, std::string>, Strings> split;  // by stage and axis
  std::map<std::string, double> norms;

  for (const std::string& key : step.keys()) {
    TensorSummary& tensor = summary.tensors.emplace_back(
        TensorSummary{key, step.shape(key), step.dtype(key), placement_of(step, key), std::nan("")});
    for (const auto& [rank, entry] : step.pieces(key))
      tensor.bytes += entry->absent ? 0 : static_cast<Index>(entry->stored.bytes());
    summary.bytes += tensor.bytes;
    const auto view = view_rows(step, key, {});
    if (!view || !view->complete()) continue;
    tensor.shape = view->shape();
    norms[key] = tensor.norm = compare::norm(view->copy(0), 2);

    const std::string stage = stage_of(key);
    const double spread = spread_of(*view);
    if (!std::isfinite(tensor.norm + spread) && !skipped && !overflow) {
      const Field first = view->copy(0);
      overflow = rules::non_finite_in(key, *view, may_be_masked(key) ? &first : nullptr);
      if (overflow) summary.findings.push_back(complete(*overflow, step, stage));
    }
    const bool own = key == capture::kind_of(key);  // scalars differ with the rows, and norms have their own check
    const bool weight = key.starts_with("param/") || key.starts_with("updated/");
    const bool exact = (stage == "state" && step.number() == 0) || (weight && in_lockstep);
    const double allowed = (stage == "data" ? 0 : exact ? 4 * unit_roundoff(DType::fp32) : noise) * tensor.norm;
    if (own || !(spread > allowed)) continue;
    if (const AxisNames axes = disagreeing_axes(*view, step, allowed); !axes.empty())
      split[{stage, axes[0]}].push_back(key);
  }

  for (const std::string& stage : kStages) {
    const auto first = std::ranges::find(split, stage, [](const auto& item) { return item.first.first; });
    if (first == split.end()) continue;
    summary.findings.push_back(disagreement(step, first->second, first->first.second));
    break;
  }
  const auto take = [&](rules::Answer answer, const std::string& stage) {
    if (answer) summary.findings.push_back(complete(std::move(*answer), step, stage));
  };
  take(rules::collective_mismatch(step), "backward");
  take(rules::reduced_twice_in_ledger(step, false), "gradients");
  if (!overflow && !skipped && split.empty() && !step.keys("grad").empty()) {
    ClipAudit audit = audit_clipping(step, clips_or_none(step), norms, {});
    if (step.first().clips.empty()) audit.clipped.clear();
    take(rules::wrong_clip_norm(step, audit), "clipping");
  }
  return summary;
}

}  // namespace gradparity::diagnose
