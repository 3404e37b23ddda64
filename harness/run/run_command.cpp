#include "harness/faults/catalogue.h"
#include "harness/report/progress.h"
#include "harness/run/commands.h"
#include "harness/run/layout_runner.h"
#include "harness/run/reporter.h"

namespace gradparity::run {
namespace {

// Notes whether every run that started went as expected, and gives the exit code of --expect.
int compare_with(const scenario::Expect& expect, report::Report& report) {
  int code = kParity;
  for (const report::Run& run : report.runs) {
    const auto difference = run.refused ? std::nullopt : surprise(run, expect);
    if (!difference) continue;
    report.notes.push_back(fmt::format("--expect: under {} in {}, {}", run.layout, run.precision, *difference));
    report.unexpected = true;
    code = run.judgement.verdict != diagnose::Verdict::inconclusive || code == kDivergence ? kDivergence : kNoVerdict;
  }
  if (code == kParity) report.notes.emplace_back("--expect: this is the expected outcome");
  return code;
}

// Some faults turn out to do nothing only as they run, such as a missing clip where the norm is small. That is no pass,
// unless the scenario expects one, as a workaround does.
void doubt_idle_faults(const scenario::Scenario& scenario, report::Run& run) {
  const auto bug = std::ranges::find_if(scenario.faults, [](const scenario::Fault& fault) {
    return !faults::fault_named(fault.name, "faults").cause.empty();
  });
  const bool expected = scenario.expect && scenario.expect->verdict == "pass";
  if (bug == scenario.faults.end() || expected || run.judgement.verdict != diagnose::Verdict::pass) return;
  run.judgement.withhold(
      {diagnose::Reason::fault_had_no_effect, fmt::format("the fault {} changed nothing beyond the bounds: it has no "
                                                          "effect here, or rounding or a sketch hides it; try "
                                                          "fp64, and --no-sketch",
                                                          bug->name)});
}

void check_expectation(const scenario::Scenario& scenario) {
  const Strings& causes = names_of(diagnose::Cause{});
  if (!scenario.expect || scenario.expect->cause.empty() || std::ranges::count(causes, scenario.expect->cause) > 0)
    return;
  throw InputError("{}: expect.cause: unknown cause \"{}\"; {}", scenario.where(), scenario.expect->cause,
                   suggest(scenario.expect->cause, causes));
}

}  // namespace

int run_command(const cli::RunOptions& options) {
  Reporter reporter(options.outputs, options.git_bisect);
  const Machine machine(options.launch, [&](const comm::Failure& failure) { return reporter.end_early(failure); });
  scenario::Scenario scenario = machine.read_scenario(options.scenario);
  check_expectation(scenario);
  const report::Targets targets(machine.leads() ? options.outputs : report::Outputs{});
  LayoutRunner runner(std::move(scenario), machine, options.evidence);
  report::Report plan = runner.plan();
  if (!options.capture.empty()) {
    runner.keep_captures_in(options.capture);
    plan = runner.plan();  // saved captures stay whole where they can, which the notes tell
  }
  plan.command = options.command;
  if (machine.leads()) {
    spare_inputs(targets, runner.scenario());
    for (const Path& folder : runner.capture_folders()) targets.keep_out_of(folder);
  }
  reporter.begin(plan);

  report::Report report;
  try {
    report::Progress progress(std::ranges::count(plan.runs, false, &report::Run::refused), machine.leads());
    report = runner.run_all(
        [&](std::size_t index) {
          reporter.starting(index);
          progress.next(plan.runs[index].layout + " " + plan.runs[index].precision);
        },
        [&](std::size_t index, report::Run& run) {
          doubt_idle_faults(runner.scenario(), run);
          reporter.finished(index, run);
        });
  } catch (const std::exception& error) {
    // A full disk, or a reference that fails, must not lose the runs that are done.
    if (machine.leads()) reporter.end_early({.message = without_trace(error.what())});
    throw;
  }
  if (!machine.leads()) return kParity;  // finish_job gives it the leader's code
  report.command = options.command;
  const int code = options.expect ? compare_with(runner.scenario().expect.value_or(scenario::Expect{}), report)
                                  : report::exit_code(report.verdict);
  reporter.publish(report);
  return code;
}

}  // namespace gradparity::run
