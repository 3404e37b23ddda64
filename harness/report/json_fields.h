// The fields of a JSON report, listed once for both the writer and the reader.
//
// `each_field(part, field)` calls `field(name, member, presence)` for each field of a part, in the file's order.
#pragma once

#include <concepts>
#include <cstdint>

#include "harness/report/report.h"

namespace gradparity::report {

enum class Presence : std::uint8_t {
  required,  // always written, and a report without it is damaged
  written,   // always written
  if_set,    // left out when empty or false
};

using enum Presence;

template <class Part, class Named>
concept Is = std::same_as<std::remove_const_t<Part>, Named>;

void each_field(Is<Axis> auto& axis, auto&& field) {
  field("name", axis.name, required);
  field("role", axis.role, required);
  field("size", axis.size, required);
  field("experts", axis.experts, if_set);
}

void each_field(Is<diagnose::Witness> auto& witness, auto&& field) {
  field("ranks", witness.ranks, required);
  field("op", witness.call.op, required);
  field("reduce", witness.call.reduce, if_set);
  field("dtype", witness.call.dtype, if_set);
  field("axes", witness.call.axes, written);
  field("elements", witness.call.elements, if_set);
  field("phase", witness.call.phase, if_set);
  field("microbatch", witness.call.microbatch, if_set);
  field("at", witness.call.at, if_set);
  field("group", witness.call.group, if_set);
  field("keys", witness.call.keys, if_set);
  field("peer", witness.call.peer, if_set);
}

void each_field(Is<diagnose::Finding> auto& finding, auto&& field) {
  field("cause", finding.cause, required);
  field("step", finding.step, required);
  field("stage", finding.stage, if_set);
  field("axis", finding.axis, if_set);
  field("factor", finding.factor, if_set);
  field("rank", finding.rank, if_set);
  field("ranks", finding.ranks, if_set);
  field("module", finding.module, if_set);
  field("module_class", finding.module_class, if_set);
  field("source", finding.source, if_set);
  field("pipeline_stage", finding.pipeline_stage, if_set);
  field("experts", finding.experts, if_set);
  field("message", finding.message, required);
  field("tensors", finding.tensors, required);
  field("notes", finding.notes, written);
  field("help", finding.help, written);
  field("evidence", finding.evidence, written);
  field("collectives", finding.collectives, written);
  field("consequences", finding.consequences, written);
}

void each_field(Is<diagnose::TensorResult> auto& tensor, auto&& field) {
  field("step", tensor.step, required);
  field("key", tensor.key, required);
  field("error", tensor.error, required);
  field("bound", tensor.bound, required);
  field("ok", tensor.ok, required);
  field("rank_errors", tensor.rank_errors, if_set);
}

void each_field(Is<diagnose::StepScalars> auto& step, auto&& field) {
  field("step", step.step, required);
  field("loss", step.loss, if_set);
  field("reference_loss", step.reference_loss, if_set);
  field("reference_grad_norm", step.reference_grad_norm, if_set);
  field("losses", step.losses, written);
  field("tokens", step.tokens, written);
  field("grad_norms", step.grad_norms, written);
  field("skipped", step.skipped, if_set);
  field("balance_factor", step.balance_factor, if_set);
}

void each_field(Is<diagnose::Sample> auto& sample, auto&& field) {
  field("first_step", sample.first_step, required);
  field("last_step", sample.last_step, required);
  field("steps", sample.steps, required);
  field("of_bound", sample.of_bound, written);
}

void each_field(Is<diagnose::Unchecked> auto& unchecked, auto&& field) {
  field("stage", unchecked.stage, required);
  field("reason", unchecked.reason, required);
}

void each_field(Is<diagnose::Power> auto& power, auto&& field) {
  field("overall", power.overall, required);
  field("scale", power.scale, required);
  field("weakest", power.weakest, required);
  field("weakest_tensor", power.weakest_tensor, required);
  field("rank", power.rank, if_set);
  field("clip_norm", power.clip_norm, if_set);
  field("update", power.update, if_set);
  field("balance", power.balance, if_set);
  field("forward", power.forward, if_set);
}

void each_field(Is<diagnose::Override> auto& given, auto&& field) {
  field("pattern", given.pattern, required);
  field("bound", given.bound, if_set);
  field("matched", given.matched, required);
}

void each_field(Is<OptimizerBytes> auto& bytes, auto&& field) {
  field("optimizer", bytes.optimizer, required);
  field("by_rank", bytes.by_rank, required);
  field("adamw_by_rank", bytes.adamw_by_rank, required);
}

void each_field(Is<Run> auto& run, auto&& field) {
  auto& judgement = run.judgement;
  field("layout", run.layout, required);
  field("precision", run.precision, required);
  field("verdict", judgement.verdict, required);
  field("refused", run.refused, if_set);
  field("reason", judgement.reason, if_set);
  field("reason_code", judgement.reason_code, if_set);
  field("differences", judgement.differences, if_set);
  field("findings", judgement.findings, required);
  field("warnings", judgement.warnings, written);
  field("notes", judgement.notes, written);
  field("bounds", judgement.bounds, if_set);
  field("repeat", judgement.repeat, if_set);
  field("checked", judgement.checked, written);
  field("unchecked", judgement.unchecked, written);
  field("power", judgement.power, if_set);
  field("overrides", judgement.overrides, written);
  field("mesh", judgement.mesh.axes, written);
  field("places", judgement.places, written);
  field("optimizer_bytes", run.optimizer_bytes, if_set);
  field("captures", run.captures, if_set);
  field("protection", run.protection, if_set);
  field("samples", judgement.samples, if_set);
  field("steps", judgement.steps, written);
  field("tensors", judgement.tensors, written);
}

void each_field(Is<CaseSize> auto& size, auto&& field) {
  field("ranks", size.ranks, required);
  field("layers", size.layers, required);
  field("steps", size.steps, required);
  field("rows", size.rows, required);
  field("features", size.features, required);
  field("parameters", size.parameters, if_set);
}

void each_field(Is<Trial> auto& trial, auto&& field) {
  field("change", trial.change, required);
  field("outcome", trial.outcome, required);
}

void each_field(Is<Bisection> auto& bisection, auto&& field) {
  field("step", bisection.step, if_set);
  field("stage", bisection.stage, if_set);
  field("module", bisection.module, if_set);
  field("kind", bisection.kind, if_set);
  field("needs", bisection.needs, written);
  field("irrelevant", bisection.irrelevant, written);
  field("before", bisection.before, if_set);
  field("after", bisection.after, if_set);
  field("complete", bisection.complete, required);
  field("out", bisection.out, if_set);
  field("smallest", bisection.smallest, if_set);
  field("trials", bisection.trials, written);
}

void each_field(Is<Report> auto& report, auto&& field) {
  field("verdict", report.verdict, required);
  field("unexpected", report.unexpected, if_set);
  field("name", report.name, written);
  field("command", report.command, written);
  field("notes", report.notes, written);
  field("versions", report.versions, written);
  field("backend", report.backend, if_set);
  field("device", report.device, if_set);
  field("scenario", report.scenario, if_set);
  field("bisection", report.bisection, if_set);
  field("runs", report.runs, required);
}

}  // namespace gradparity::report
