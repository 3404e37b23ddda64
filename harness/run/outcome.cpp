#include "harness/diagnose/causes.h"
#include "harness/diagnose/trace.h"
#include "harness/run/commands.h"

namespace gradparity::run {
namespace {

// One line for all ranks that stand at the same place.
Strings describe_ranks(const comm::Failure& failure) {
  std::map<std::string, std::vector<int>> by_state;
  for (int rank = 0; rank < std::ssize(failure.ranks); ++rank) {
    const comm::RankState& state = failure.ranks[rank];
    const std::string next = state.pending    ? "pending " + describe(*state.pending)
                             : state.finished ? "finished"
                                              : "no call pending";
    by_state[fmt::format("{}; last {}", next, state.last ? describe(*state.last) : "none")].push_back(rank);
  }
  Strings lines;
  for (const auto& [state, ranks] : by_state) lines.push_back(fmt::format("{}: {}", list_ranks(ranks), state));
  std::ranges::sort(lines);
  return lines;
}

diagnose::Finding mismatch_of(const comm::Failure& failure, Index step) {
  using diagnose::Stage;
  diagnose::Finding finding{.cause = diagnose::Cause::collective_mismatch,
                            .step = step,
                            .message = failure.message,
                            .notes = describe_ranks(failure)};
  finding.help = explanation_of(diagnose::Cause::collective_mismatch).help;
  finding.stage = Stage::gradients;
  if (!failure.culprits.empty()) finding.rank = failure.culprits[0];
  for (int rank = 0; rank < std::ssize(failure.ranks); ++rank) {
    const auto& pending = failure.ranks[rank].pending;
    if (pending) diagnose::add_witness(finding.collectives, rank, *pending);
    if (!pending || finding.axis || pending->axes.empty() || std::ranges::count(failure.culprits, rank) > 0) continue;
    static const std::map<std::string, Stage> kStageOfPhase{{"forward", Stage::forward},
                                                            {"backward", Stage::backward},
                                                            {"clip", Stage::clipping},
                                                            {"update", Stage::update}};
    if (kStageOfPhase.contains(pending->phase)) finding.stage = kStageOfPhase.at(pending->phase);
    finding.axis = pending->axes[0];
    finding.tensors = pending->keys;
  }
  return finding;
}

}  // namespace

void add_failure(const comm::Failure& failure, Index step, const Mesh& mesh, diagnose::Judgement& judgement) {
  judgement.mesh = mesh;
  judgement.places.clear();
  for (int rank = 0; rank < mesh.size(); ++rank) judgement.places.push_back(mesh.place_of(rank));
  judgement.power.reset();
  const std::string& message = failure.message;
  if (failure.kind == comm::Failure::Kind::mismatch) {
    judgement.findings.push_back(mismatch_of(failure, step));
  } else if (!judgement.findings.empty()) {
    judgement.notes.push_back(message);
  } else if (failure.kind == comm::Failure::Kind::timeout) {
    std::ranges::move(describe_ranks(failure), std::back_inserter(judgement.notes));
  }
  const bool timed_out = failure.kind == comm::Failure::Kind::timeout;
  if (judgement.findings.empty())
    return judgement.withhold({timed_out ? diagnose::Reason::timed_out : diagnose::Reason::run_failed, message});
  judgement.verdict = diagnose::Verdict::fail;
  judgement.reason.clear();
  judgement.reason_code = {};
}

std::optional<std::string> surprise(const report::Run& run, const scenario::Expect& expect) {
  const auto& findings = run.judgement.findings;
  const std::string verdict = report::status_of(run), wanted = !expect.verdict.empty() ? expect.verdict
                                                               : expect.cause.empty()  ? "pass"
                                                                                       : "fail";
  const auto differs = [](std::string_view what, const auto& got, const auto& expected) {
    return fmt::format("the {} is {}, and {} was expected", what, got, expected);
  };
  if (verdict != wanted)
    return differs("verdict", findings.empty() ? verdict : fmt::format("{} ({})", verdict, findings[0].cause.name()),
                   wanted);
  if (findings.empty()) return std::nullopt;
  const diagnose::Finding& root = findings[0];
  if (!expect.cause.empty() && root.cause.name() != expect.cause)
    return differs("cause", root.cause.name(), expect.cause);
  if (!expect.axis.empty() && root.axis != expect.axis) return differs("axis", root.axis.value_or("none"), expect.axis);
  if (expect.step && root.step != *expect.step) return differs("step", root.step, *expect.step);
  if (!expect.module.empty() && !matches(expect.module, root.module.value_or("")))
    return differs("module", root.module.value_or("none"), expect.module);
  if (expect.factor && !(root.factor && std::abs(*root.factor / *expect.factor - 1) <= 0.01)) {
    return differs("factor", root.factor ? fmt::format("{:.4g}", *root.factor) : "none", *expect.factor);
  }
  const auto other =
      std::ranges::find_if_not(root.tensors, [&](const std::string& key) { return matches_any(expect.tensors, key); });
  if (!expect.tensors.empty() && (root.tensors.empty() || other != root.tensors.end())) {
    return differs("tensor", root.tensors.empty() ? "none" : *other,
                   fmt::format("{}", fmt::join(expect.tensors, " or ")));
  }
  return std::nullopt;
}

}  // namespace gradparity::run
