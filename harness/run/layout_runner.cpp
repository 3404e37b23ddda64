#include "harness/run/layout_runner.h"

#include "harness/diagnose/decision/sweep.h"
#include "harness/diagnose/judge.h"
#include "harness/diagnose/step_judge.h"
#include "harness/faults/catalogue.h"
#include "harness/run/commands.h"
#include "harness/run/recording.h"
#include "harness/run/sharded_run.h"
#include "harness/scenario/scenario.h"

namespace gradparity::run {
namespace {

using scenario::Layout;
using scenario::Precision;

std::string run_name(const Layout& layout, const Precision& precision) { return layout.name() + "-" + precision.name; }

// Checked again, since another program may have recorded there since the sweep began.
void save(const capture::Capture& capture, const Path& folder) {
  check_own_capture(folder);
  capture.write(folder);
}

// A pass on `single` alone would say nothing about sharding, so that is never the default.
std::vector<Layout> choose_layouts(const scenario::Scenario& scenario, const reference::Blueprint& blueprint,
                                   const Machine& machine) {
  const int ranks = machine.threaded() ? scenario::kDefaultRanks : machine.world().processes();
  if (ranks == 1) {
    throw InputError(
        "{}: layouts: none is named, and 1 process can run no sharded one; use mpirun -n {}, run on threads with "
        "--backend threads, or ask for --layout single",
        scenario.where(), scenario::kDefaultRanks);
  }
  const auto layouts = scenario::fit_default_layouts(ranks, [&](const Layout& layout) {
    return scenario.batch_fits(layout) && !blueprint.obstacle(layout, scenario.data);
  });
  if (layouts.size() > 1) return layouts;
  throw InputError(
      "{}: layouts: none is named, and no sharded one of up to {} ranks fits this model and a data.batch of {}; make "
      "data.batch a multiple of {} or leave it out, or name the layouts",
      scenario.where(), ranks, scenario.data.batch, ranks * scenario.train.accumulation);
}

}  // namespace

LayoutRunner::LayoutRunner(scenario::Scenario scenario, const Machine& machine, cli::EvidenceOptions evidence)
    : scenario_(std::move(scenario)), machine_(machine), evidence_(evidence), model_(reference::make_model(scenario_)) {
  const reference::Blueprint& blueprint = model_->blueprint();
  const int processes = machine.world().processes();
  if (scenario_.layouts.empty()) scenario_.layouts = choose_layouts(scenario_, blueprint, machine);
  for (const Layout& layout : scenario_.layouts) {
    if (machine.threaded() || layout.ranks() <= processes) continue;
    throw InputError(
        "{}: layouts: {} needs {} ranks, and {} started; use mpirun -n {}, or run without mpirun on threads",
        scenario_.where(), layout.name(), layout.ranks(),
        processes == 1 ? "1 process was" : fmt::format("{} processes were", processes), layout.ranks());
  }
  scenario_.model = blueprint.options;
  scenario_.data.file = model_->data().file;
  if (!scenario_.capture.activations)
    scenario_.capture.activations =
        !is_large(blueprint) || has_room_for_activations(*model_, scenario_, machine, evidence);
  faults::check_faults(scenario_, blueprint);
  if (is_large(blueprint)) keep_heap_tight();
  prepare_policy();
}

LayoutRunner::~LayoutRunner() = default;

// The other processes learn what matters to them as each step begins.
void LayoutRunner::prepare_policy() {
  policy_ = std::make_unique<CapturePolicy>(
      machine_.leads() ? choose_policy(*model_, scenario_, machine_, evidence_, !captures_.empty())
                       : CapturePolicy{.recorder_grade = evidence_.recorder_grade});
  baselines_ = std::make_unique<Baselines>(*model_, scenario_, machine_, *policy_);
}

parallel::RunSetup LayoutRunner::job(const Layout& layout, const Precision& precision) const {
  return {*model_, scenario_, layout, precision, machine_.device(), *scenario_.capture.activations};
}

Path LayoutRunner::folder_of(const std::string& name) const { return captures_ / name; }

std::string LayoutRunner::baseline_name(const char* which, const Layout& layout, const Precision& precision) const {
  if (routes()) return fmt::format("{}-{}", which, run_name(layout, precision));
  if (which == std::string_view("truth")) return which;
  const auto ranks = ranks_to_repeat(layout, precision);
  return fmt::format("{}-{}{}", which, precision.name, ranks ? fmt::format("-split-{}", *ranks) : "");
}

// In 16 bits, a reference with the data ranks' own shapes is a thousand times nearer to them than a joined one. Float8
// takes its scales over all ranks' rows, and so needs those joined.
std::optional<int> LayoutRunner::ranks_to_repeat(const Layout& layout, const Precision& precision) const {
  const capture::Precision declared = blank_record(job(layout, precision), 0, 0).precision;
  if (routes() || declared.float8 || !narrower(*declared.compute, DType::fp32)) return std::nullopt;
  return layout.tp || layout.pp || layout.cp ? std::nullopt : std::optional(layout.data_ranks());
}

std::vector<Path> LayoutRunner::capture_folders() const {
  if (captures_.empty()) return {};
  std::vector<Path> folders;
  for (const Precision& precision : scenario_.precisions) {
    for (const Layout& layout : scenario_.layouts) {
      for (const std::string& name : {baseline_name("truth", layout, precision),
                                      baseline_name("reference", layout, precision), run_name(layout, precision)}) {
        if (std::ranges::count(folders, folder_of(name)) == 0) folders.push_back(folder_of(name));
      }
    }
  }
  return folders;
}

void LayoutRunner::keep_captures_in(const Path& folder) {
  captures_ = folder;
  prepare_policy();
  if (!machine_.leads()) return;
  std::error_code error;
  std::filesystem::create_directories(folder, error);
  if (error)
    throw InputError("--capture {}: {}; choose a folder that can be written", folder.string(), error.message());
  check_writable(folder / "capture");
  for (const Path& each : capture_folders()) check_own_capture(each);
}

std::optional<std::string> LayoutRunner::obstacle(const Layout& layout, const Precision& precision,
                                                  const std::vector<scenario::Fault>& faults) const {
  return faults::obstacle(faults, job(layout, precision));
}

report::Report LayoutRunner::plan() const {
  report::Report report{.name = scenario_.name, .scenario = scenario::to_json(scenario_), .notes = model_->notes()};
  report.notes.insert(report.notes.end(), policy_->notes.begin(), policy_->notes.end());
  machine_.describe(report);
  for (const Layout& layout : scenario_.layouts) {
    for (const Precision& precision : scenario_.precisions) {
      const auto refusal = obstacle(layout, precision, scenario_.faults);
      report.runs.push_back({.layout = layout.name(),
                             .precision = precision.name,
                             .judgement = {.reason = refusal.value_or("it has not run"),
                                           .reason_code = diagnose::Reason::not_run,
                                           .mesh = layout.mesh()},
                             .refused = refusal.has_value()});
    }
  }
  if (std::ranges::all_of(report.runs, &report::Run::refused)) {
    const report::Run& last = report.runs.back();
    throw InputError("{}: faults: under {} in {}, {}; choose a layout, precision, model or setting that has that",
                     scenario_.where(), last.layout, last.precision, last.judgement.reason);
  }
  return report;
}

void LayoutRunner::prepare_baselines(const Layout& layout, const Precision& precision) {
  if (evidence_.no_reference || !machine_.leads()) return;
  const bool saves = !captures_.empty() && !routes();
  if (baselines_->make_truth() && saves) save(baselines_->truth(), folder_of("truth"));
  if (!routes() && baselines_->make_reference(precision, ranks_to_repeat(layout, precision)) && saves)
    save(baselines_->reference(), folder_of(baseline_name("reference", layout, precision)));
}

void LayoutRunner::save_run(const Layout& layout, const Precision& precision, const capture::Capture& candidate,
                            report::Run& result) const {
  result.captures = {{"truth", folder_of(baseline_name("truth", layout, precision))},
                     {"reference", folder_of(baseline_name("reference", layout, precision))},
                     {"candidate", folder_of(run_name(layout, precision))}};
  save(candidate, result.captures["candidate"]);
  if (!routes() || evidence_.no_reference) return;
  save(baselines_->truth(), result.captures["truth"]);
  save(baselines_->reference(), result.captures["reference"]);
}

report::Run LayoutRunner::run(const Layout& layout, const Precision& precision,
                              const std::vector<scenario::Fault>& faults) {
  prepare_baselines(layout, precision);
  // Each step is judged as it ends. It waits only to be saved, or for baselines that take its routing.
  std::optional<diagnose::StepJudge> judge;
  const bool compares = !evidence_.no_reference;
  if (machine_.leads() && (!routes() || !compares)) {
    judge.emplace(diagnose::StepJudge::Setup{
        .has_reference = compares, .has_truth = compares, .sketched = compares && policy_->mode.sketch});
  }
  ShardedRun sharded(job(layout, precision), faults, machine_, *policy_);
  StepSpool spool(scenario_.train.steps);
  capture::Capture kept;
  int finished = 0;
  for (; finished < scenario_.train.steps; ++finished) {
    const auto step = sharded.step(baselines_->weights(finished));
    if (sharded.failure()) break;
    if (judge && compares)
      judge->add({baselines_->reference().step(finished), step, baselines_->truth().step(finished)});
    if (judge && !compares) judge->add({.candidate = step});
    if (step && (!judge || !captures_.empty())) spool.put(step, kept);
  }
  report::Run result{.layout = layout.name(), .precision = precision.name};
  if (!machine_.leads()) return result;

  // The steps that finished count even if a later one failed: they may hold the root cause.
  if (finished > 0) {
    if (judge) {
      result.judgement = judge->finish();
    } else {
      baselines_->replay(precision, sharded.routing());
      result.judgement = diagnose::judge(baselines_->reference(), kept, {.truth = &baselines_->truth()});
    }
    if (!captures_.empty()) save_run(layout, precision, kept, result);
  }
  if (const auto& failure = sharded.failure()) {
    add_failure(*failure, finished, layout.mesh(), result.judgement);
  } else {
    result.optimizer_bytes = sharded.optimizer_bytes();
  }
  return result;
}

report::Report LayoutRunner::run_all(const std::function<void(std::size_t)>& before,
                                     const std::function<void(std::size_t, report::Run&)>& after) {
  report::Report report = plan();
  const std::size_t precisions = scenario_.precisions.size();
  for (std::size_t p = 0; p < precisions; ++p) {
    for (std::size_t index = p; index < report.runs.size(); index += precisions) {
      if (report.runs[index].refused) continue;
      if (before) before(index);
      report.runs[index] = run(scenario_.layouts[index / precisions], scenario_.precisions[p], scenario_.faults);
      if (after) after(index, report.runs[index]);
    }
  }
  report.verdict = diagnose::decision::overall_verdict(report.runs);
  std::ranges::move(diagnose::decision::blame_axes(report.runs), std::back_inserter(report.notes));
  return report;
}

}  // namespace gradparity::run
