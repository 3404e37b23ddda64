#include "harness/bisect/reruns.h"

#include <cstdio>

#include "harness/core/files.h"
#include "harness/core/text.h"
#include "harness/report/terminal.h"

namespace gradparity::bisect {

std::optional<std::string> Control::reason_to_stop() const {
  if (is_interrupted()) return "interrupted";
  if (std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count() < budget) return std::nullopt;
  return fmt::format("the budget of {:g} s ran out; --budget gives more", budget);
}

void print_progress(const std::string& line) { std::fputs(report::wrap("", line, 6).c_str(), stderr); }

Outcome Outcome::of(const report::Report& report) {
  const report::Run& run = report.runs.at(0);
  if (run.refused) return {Kind::refused, "refused"};
  if (run.judgement.verdict == diagnose::Verdict::pass) return {Kind::pass, "pass"};
  if (run.judgement.verdict != diagnose::Verdict::fail || run.judgement.findings.empty()) {
    return {Kind::unknown, "unknown"};
  }
  return {Kind::fail, run.judgement.findings[0].cause.name()};
}

void Reruns::check_stop() const {
  if (const auto reason = control_.reason_to_stop()) throw Stopped(*reason);
}

report::Report Reruns::run(const Json& candidate, const std::string& change) {
  try {
    last_ = runner_(candidate);
  } catch (const Unavailable& error) {
    last_ = {
        .runs = {{.judgement = diagnose::Judgement::without_verdict({diagnose::Reason::run_failed, error.what()})}}};
  }
  const Outcome outcome = known_[dump(candidate)] = Outcome::of(last_);
  trials_.push_back({change, outcome.name});
  if (control_.progress) {
    const bool explain = outcome.kind == Outcome::Kind::unknown;
    control_.progress(fmt::format("{:>4}  {}: {}{}", trials_.size(), change, outcome.name,
                                  explain ? " (" + last_.runs[0].judgement.reason + ")" : ""));
  }
  return last_;
}

Outcome Reruns::attempt(const Json& candidate, const std::string& change) {
  const std::string key = dump(candidate);
  if (known_.contains(key)) return known_[key];
  check_stop();
  try {
    run(candidate, change);
  } catch (const InputError&) {
    known_[key] = {Outcome::Kind::invalid, "invalid"};
  }
  if (known_[key].kind == Outcome::Kind::unknown) check_stop();  // the stop itself may have cut the run short
  return known_[key];
}

void locate(const report::Run& run, report::Bisection& bisection) {
  const diagnose::Finding& root = run.judgement.findings.at(0);
  bisection.step = root.step;
  bisection.stage = root.stage.name();
  bisection.module = root.module.value_or("");
  if (root.module || root.tensors.empty()) return;
  // A module's output has the module's name; a parameter's name ends with its own.
  const std::string& key = root.tensors[0];
  const std::size_t slash = key.find('/');
  if (slash == std::string::npos || key.starts_with("input/")) return;
  const bool of_module = key.starts_with("activation") || key.starts_with("input_grad/");
  const std::string name = key.substr(slash + 1);
  bisection.module = of_module ? name : name.substr(0, name.rfind('.'));
}

report::Targets check_files(const std::string& out, const report::Outputs& outputs) {
  if (out == "-") throw InputError("--out: give a file; the JSON report, as with --json -, also holds the case");
  return report::Targets(outputs, {{"--out", out}});
}

void write_smallest(report::Report& report, const std::string& out) {
  if (out.empty() || !report.bisection) return;
  const std::string text = report.bisection->smallest.dump(2, ' ', false, Json::error_handler_t::replace);
  write_file(out, {escape_bidi_controls(text), "\n"});
  report.bisection->out = out;
}

int conclude(report::Report report, const std::string& out, const std::function<void(const report::Report&)>& publish) {
  try {
    write_smallest(report, out);
  } catch (const InputError&) {
    publish(report);
    throw;
  }
  publish(report);
  return report::exit_code(report.verdict);
}

}  // namespace gradparity::bisect
