#include "harness/diagnose/decision/self_check.h"

#include <algorithm>

#include "harness/compare/viewed_tensor.h"
#include "harness/diagnose/decision/imbalance.h"
#include "harness/diagnose/decision/root_cause.h"
#include "harness/diagnose/rules/cast/detectors.h"
#include "harness/diagnose/rules/shared/alone.h"

namespace gradparity::diagnose::decision {
namespace {

using Findings = std::vector<Finding>;

bool is_weight(Kind kind) { return kind == Kind::param || kind == Kind::updated; }
bool is_single(const Tensor& tensor) { return tensor.layout().distinct.size() == 1; }

// With no reference, nothing shows what the replicas should have held, so the cause is open after the first step.
Finding disagreement(const Step& step, Stage stage, const Strings& keys, const std::string& axis) {
  const bool initial = stage == Stage::state && step.number() == 0;
  Finding finding{.cause = initial ? "initial_state" : "unexplained", .tensors = keys, .axis = axis};
  finding.message = fmt::format("the replicas of {} disagree along axis {}", counted(keys.size(), "tensor"), axis);
  if (stage == Stage::data) {
    finding.cause = "data_mismatch";
    finding.message = fmt::format("the ranks of axis {} should share their rows, but have different ones", axis);
  } else if (!initial)
    finding.help = "this is what a missing sync looks like; diff against a single-device run to confirm it";
  return complete(std::move(finding), step, stage);
}

// The first non-finite value, and the earliest stage whose replicas disagree. Replicas that are `in_lockstep` get the
// same gradients, bit for bit, so their weights have no rounding to drift apart by.
Findings check_values(const Step& step, const std::vector<Held>& held, bool in_lockstep) {
  const bool skipped = std::ssize(step.skipped()) == step.ranks();
  const double computed =
      margin::kReplicaShare * NoiseModel::assumed(noise::rounding_of(step).compute, step.keys(Kind::grad).size()).limit;
  Findings findings;
  std::map<std::pair<Stage, std::string>, Strings> split;  // by stage and axis
  for (const auto& [key, tensor, norm] : held) {
    const Kind kind = capture::kind(key);
    const Stage stage = stage_of(kind);
    const double spread = compare::spread(*tensor);
    if (!std::isfinite(norm + spread) && !skipped && findings.empty()) {
      const Values first = tensor->copy();
      const auto overflow = rules::first_non_finite(key, *tensor, capture::may_be_masked(kind) ? &first : nullptr);
      if (overflow) findings.push_back(complete(*overflow, step, stage));
    }
    const bool exact = (stage == Stage::state && step.number() == 0) || (is_weight(kind) && in_lockstep);
    const double copied = margin::kOneOperation * unit_roundoff(DType::fp32);
    const double allowed = (stage == Stage::data ? 0 : exact ? copied : computed) * norm;
    // Scalars differ with the rows, and norms have their own check.
    if (capture::is_nameless(kind) || kind == Kind::other || !(spread > allowed)) continue;
    if (const AxisNames axes = disagreeing_axes(*tensor, step, allowed); !axes.empty())
      split[{stage, axes[0]}].push_back(key);
  }
  if (!split.empty()) {
    const auto& [where, keys] = *split.begin();
    findings.push_back(disagreement(step, where.first, keys, where.second));
  }
  return findings;
}

// Where all before it is known to be sound, replicas that come apart in the update have only the optimizer to blame.
void blame_optimizer(const Step& step, Findings& findings) {
  if (findings.size() != 1 || findings[0].cause != "unexplained" || findings[0].stage != stage_name(Stage::update))
    return;
  const std::string axis = findings[0].axis.value_or("");
  findings[0] = complete(
      {.cause = "wrong_update",
       .tensors = findings[0].tensors,
       .axis = axis,
       .message = fmt::format("the replicas of {} moved differently along axis {}, from the same gradients",
                              counted(findings[0].tensors.size(), "parameter"), axis),
       .help = "look for what the optimizer has of its own on each rank: its settings, its state, or random numbers"},
      step, Stage::update);
}

void check_ledger(const Step& step, Findings& findings) {
  if (auto found = rules::mismatch_in_ledger(step)) findings.push_back(complete(*found, step, Stage::backward));
  if (auto found = rules::twice_in_ledger(step, false)) findings.push_back(complete(*found, step, Stage::gradients));
}

std::optional<Finding> wrong_clip(const Step& step, const ClipAudit& audit) {
  const Selection clipped = step.first().clips.empty() ? Selection{} : failing(audit.clipped);
  auto found = rules::wrong_norm_or_coefficient(step, audit.norms, clipped);
  if (!found && step.first().clips.empty()) found = rules::unequal_coefficients(step, audit.clipped);
  return found ? std::optional(complete(*found, step, Stage::clipping)) : std::nullopt;
}

std::ptrdiff_t place_of(const Finding& finding) {
  return std::ranges::find(kStages, finding.stage == kBalance ? stage_name(Stage::gradients) : finding.stage) -
         kStages.begin();
}

// What the ledger or the balance names takes the place of replicas that merely disagree from the gradients on.
void add_imbalance(const Step& step, const Step* previous, const Balance& balance, const Overrides& overrides,
                   Findings& findings) {
  Findings found;
  if (auto narrow = rules::cast::in_ledger(step, overrides)) found.push_back(complete(*narrow, step, Stage::gradients));
  if (auto twice = second_reduction(step, balance)) {
    std::erase_if(twice->tensors, [&](const std::string& key) { return overrides.ignores(key); });
    if (balance.accounts.empty()) twice->stage = stage_name(Stage::gradients);
    if (!twice->tensors.empty()) found.push_back(std::move(*twice));
  }
  if (found.empty()) found = find_imbalance(step, previous, balance);
  if (auto scaled = found.empty() ? loss_scale_left(step, balance) : std::nullopt) found.push_back(std::move(*scaled));
  if (found.empty()) return;
  std::erase_if(findings,
                [](const Finding& finding) { return place_of(finding) >= static_cast<int>(Stage::gradients); });
  std::ranges::move(found, std::back_inserter(findings));
}

// An optimizer that let a step pass may be meant to get that step's gradients too, which no capture holds.
void leave_out_earlier_turns(const Step* previous, Balance& balance) {
  std::erase_if(balance.accounts, [&](const Account& account) {
    if (account.ok || previous == nullptr || !previous->is_waiting(capture::name_in(account.key))) return false;
    balance.left_out["it may hold the passes of a step that its optimizer did not take"].push_back(account.key);
    return true;
  });
}

std::vector<Held> held_in(const Step& step, const Strings& keys) {
  std::vector<std::optional<Held>> read(keys.size());
  parallel_for(keys.size(), [&](std::size_t i) { read[i] = decision::held_in(step, keys[i]); });
  std::vector<Held> held;
  for (auto& one : read) {
    if (one) held.push_back(std::move(*one));
  }
  return held;
}

std::string as_note(const char* whose, const Finding& finding) {
  return fmt::format("inspect finds in the {}, in step {}: {}{}", whose, finding.step, finding.message,
                     finding.axis && !finding.tensors.empty() ? ", such as " + finding.tensors[0] : "");
}

// By key: one run's tensor, and whether the user bounds it.
using Compared = std::map<std::string, std::pair<const Tensor*, bool>>;

// A comparison has seen to all of its key, but for the weights of replicas in lockstep, which must be equal.
Leftovers check_open_keys(const Step& step, const Compared& compared, const Overrides& overrides) {
  Strings open;
  bool in_lockstep = true;
  for (const std::string& key : step.keys()) {
    const Kind kind = capture::kind(key);
    if (const auto found = compared.find(key); found != compared.end()) {
      const auto [tensor, overridden] = found->second;
      in_lockstep = in_lockstep && (kind != Kind::grad || is_single(*tensor));
      if (overridden || !is_weight(kind) || is_single(*tensor)) continue;
    }
    if (!capture::is_per_microbatch(kind) && kind != Kind::local_grad && !overrides.ignores(key)) open.push_back(key);
  }
  std::vector<Held> trained, others;
  for (const Held& held : held_in(step, open)) {
    const Kind kind = capture::kind(held.key);
    in_lockstep = in_lockstep && (kind != Kind::grad || is_single(*held.tensor));
    (is_weight(kind) || kind == Kind::grad || kind == Kind::clipped ? trained : others).push_back(held);
  }
  if (!in_lockstep) std::erase_if(trained, [&](const Held& held) { return compared.contains(held.key); });
  Leftovers found{check_values(step, trained, in_lockstep)};
  if (in_lockstep && !compared.empty() && !step.keys(Kind::clipped).empty()) blame_optimizer(step, found.findings);
  for (const Finding& finding : check_values(step, others, in_lockstep))
    found.notes.push_back(as_note("candidate", finding));
  return found;
}

}  // namespace

std::optional<Held> held_in(const Step& step, const std::string& key) {
  TensorPtr tensor =
      compare::whole_tensor(capture::has_rows(capture::kind(key)) ? nullptr : &step, key, step.shape(key));
  if (auto view = tensor ? std::nullopt : view_rows(step, key, {}); view && view->complete()) {
    tensor = compare::tensor_of(std::move(*view));
  }
  return tensor ? std::optional(Held{key, tensor, tensor->norm(0, 2)}) : std::nullopt;
}

Alone check_alone(const Step& step, const Neighbours& neighbours, const Overrides& overrides) {
  Strings keys = step.keys();
  std::erase_if(
      keys, [&](const std::string& key) { return overrides.ignores(key) || capture::kind(key) == Kind::local_grad; });
  std::vector<Held> held, buffers;
  KnownGradients gradients;
  for (Held& one : held_in(step, keys)) {
    if (capture::kind(one.key) == Kind::grad) gradients[one.key] = {one.tensor, one.norm};
    const bool is_buffer = capture::kind(one.key) == Kind::buffer || capture::kind(one.key) == Kind::updated_buffer;
    (is_buffer && std::isfinite(one.norm) ? buffers : held).push_back(std::move(one));
  }
  const bool in_lockstep =
      std::ranges::all_of(gradients, [](const auto& item) { return is_single(*item.second.tensor); });
  Alone found{.findings = check_values(step, held, in_lockstep), .balance = balance_of(step, overrides)};
  leave_out_earlier_turns(neighbours.previous, found.balance);
  Findings& findings = found.findings;
  for (const Finding& finding : check_values(step, buffers, in_lockstep)) {
    found.coverage.notes.push_back(fmt::format("{}, such as {}; statistics of a rank's own rows do that by right",
                                               finding.message, finding.tensors[0]));
  }
  const bool finite = std::ranges::count(findings, "non_finite", &Finding::cause) == 0;
  const bool stepped = std::ssize(step.skipped()) < step.ranks() && step.aborted().empty();
  if (auto rows = rules::same_rows(step, overrides)) findings.push_back(complete(*rows, step, Stage::data));
  if (auto odd = rules::mismatch_in_ledger(step)) findings.push_back(complete(*odd, step, Stage::backward));
  const auto scales = rules::unequal_loss_scales(step);
  if (scales) findings = {complete(*scales, step, Stage::loss)};
  if (finite && !scales) add_imbalance(step, neighbours.previous, found.balance, overrides, findings);
  // A cause takes the place of the replicas that disagree because of it.
  const auto sound_before = [&](Stage stage) {
    return stepped && std::ranges::all_of(findings, [&](const Finding& finding) {
             return finding.cause == "unexplained" && place_of(finding) >= static_cast<int>(stage);
           });
  };
  if (sound_before(Stage::clipping) && !gradients.empty()) {
    found.clipping = audit_clipping(step, clips_or_none(step), gradients, overrides);
    if (auto clip = wrong_clip(step, found.clipping)) findings = {*clip};
  }
  if (sound_before(Stage::update)) {
    if (auto still = rules::unmoved_weights(step, neighbours.next, overrides))
      findings = {complete(*still, step, Stage::update)};
    if (in_lockstep && !step.keys(Kind::clipped).empty()) blame_optimizer(step, findings);
  }
  std::ranges::stable_sort(findings, {}, place_of);
  return found;
}

Leftovers check_leftovers(const Evidence& evidence, const Coverage& coverage) {
  if (evidence.aborted()) return {};
  Compared own, theirs;
  for (const Comparison* tensor : coverage.admitted(evidence)) {
    own[tensor->key] = {tensor->tensor.get(), tensor->overridden};
    theirs[tensor->key] = {tensor->reference.terms[0].tensor.get(), tensor->overridden};
  }
  for (const Comparison& buffer : evidence.buffers) own[buffer.key] = {buffer.tensor.get(), buffer.overridden};
  Leftovers found = check_open_keys(evidence.candidate(), own, evidence.overrides);
  Findings in_reference = check_open_keys(evidence.reference(), theirs, evidence.overrides).findings;
  check_ledger(evidence.reference(), in_reference);
  for (const Finding& finding : in_reference) found.notes.push_back(as_note("reference", finding));
  return found;
}

Leftovers check_uncompared(const Step& step, const Overrides& overrides) {
  Leftovers found = check_open_keys(step, {}, overrides);
  check_ledger(step, found.findings);
  const ClipAudit audit = audit_clipping(step, clips_or_none(step), {}, overrides);
  const auto clip = step.skipped().empty() ? wrong_clip(step, audit) : std::nullopt;
  if (clip) found.notes.push_back(as_note("candidate", *clip));
  return found;
}

}  // namespace gradparity::diagnose::decision
