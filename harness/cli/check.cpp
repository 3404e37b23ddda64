#include "harness/cli/checks.h"
#include "harness/core/error.h"
#include "harness/diagnose/judge.h"
#include "harness/report/outputs.h"

namespace gradparity::cli {
namespace {

using capture::Capture;

Strings pins_in(const Strings& given) {
  static const Strings kPins{"weights", "optimizer", "settings", "batches", "rng", "routing"};
  Strings pins;
  for (const std::string& list : given) {
    for (const std::string& name : split(squeeze(list), ',')) {
      if (std::ranges::count(kPins, name) == 0)
        throw InputError("--own: unknown pin \"{}\"; {}", name, suggest(name, kPins));
      pins.push_back(name);
    }
  }
  return pins;
}

report::Run judged(const Runs& runs, const Path& reference, const Path& candidate, const CheckOptions& options) {
  const Capture own = Capture::open(candidate);
  report::Run result = run_of(own, diagnose::judge(Capture::open(reference), own, {.overrides = options.overrides()}));
  result.captures = {{"reference", options.baseline.empty() ? runs.kept_as("reference").string() : options.baseline},
                     {"candidate", runs.kept_as("candidate")}};
  return result;
}

// The job that goes on without stopping is the reference.
report::Run check_resume(Runs& runs, launch::Job job, const CheckOptions& options) {
  job.capture_name = "reference";
  job.recording.other_command = true;
  job.recording.resumes = "";
  const launch::RecordedRun first = runs.record(job);
  if (first.problem) {
    return {.layout = "job",
            .judgement = diagnose::Judgement::without_verdict(*first.problem),
            .captures = {{"reference", runs.kept_as("reference")}}};
  }
  const Capture saving = Capture::open(first.capture);
  launch::Job second{"the resumed job", "candidate", options.other_command(), job.recording, job.timeout};
  second.part = options.other_part();
  second.recording.start = 0;
  second.recording.resumes = saving.first_step()->first().run;
  const launch::RecordedRun resumed = runs.record(second);
  report::Run result = judged(runs, first.capture, resumed.capture, options);
  if (resumed.problem) {
    result.judgement.notes.push_back(fmt::format(
        "the job was stopped a few steps after its first save; if that was not its checkpoint, pass --start {}",
        saving.steps().front() + 1));
  }
  return result;
}

// A check replaces the captures that an earlier one has left.
void expect_baseline_apart(const CheckOptions& options) {
  for (const std::string& name : kCaptures) {
    if (std::error_code error; std::filesystem::equivalent(options.baseline, Path(options.out) / name, error))
      throw InputError("--baseline {}: this check would replace it; move it, or give another --out", options.baseline);
  }
}

int check(const CheckOptions& options, const Invocation& invocation) {
  const report::Targets targets(options.outputs);
  launch::Job job = job_to_judge(options, options, invocation, targets, kCaptures);
  job.recording.own = pins_in(options.own);
  if (!options.map.empty()) {
    if (options.reference.empty() && options.baseline.empty())
      throw InputError("--map pairs the names of two commands; give the other with --reference or --baseline");
    targets.spare(options.map, "the map");
    job.recording.names = launch::read_name_map(options.map);
  }
  if (!options.baseline.empty()) {
    expect_baseline_apart(options);
    for (const Path& folder : {Path(options.baseline), capture::pins_folder(options.baseline)})
      targets.spare_capture(folder, "the baseline");
    job = launch::replaying(std::move(job), options.baseline);
  }
  launch::Runner runner(options.out, "--out", sharing_for(job.command));
  if (runner.follows()) return runner.follow({{job.part, job.command}, {kOther, options.other_command()}});
  Runs runs(options.out, runner);
  report::Run run = runs.conclude([&] {
    if (!options.resume.empty()) return check_resume(runs, job, options);
    if (!options.baseline.empty()) return judged(runs, options.baseline, runs.record(job).capture, options);
    return check_with_reference(runs, job, options);
  });
  const int code = publish_run(std::move(run), options, invocation, name_of_job(invocation));
  if (runner.nodes() != nullptr) runner.nodes()->conclude(code);
  return code;
}

CLI::Option* add_command(CLI::App& command, const std::string& flag, std::string& text, const std::string& help) {
  const auto take = [&text, flag](const std::string& given) {
    if (squeeze(given).empty()) throw InputError("{}: is empty; give a command, in quotes", flag);
    text = given;
  };
  return command.add_option_function<std::string>(flag, take, help)->type_name("COMMAND");
}

}  // namespace

void add_check(CLI::App& app, Invocation& invocation) {
  CLI::App& command = *app.add_subcommand("check", "Check the training command after --, as it is");
  const auto options = std::make_shared<CheckOptions>();
  options->out = "gradparity-check";
  add_path(command, "--out", options->out, "The folder for the captures (default gradparity-check)")->type_name("DIR");
  add_job_flags(command, *options);
  CLI::Option* reference = add_command(command, "--reference", options->reference,
                                       "A shell command to compare with, in place of the same as one process");
  CLI::Option* baseline = add_path(command, "--baseline", options->baseline, "Compare with what `record` has kept");
  baseline->type_name("DIR")->excludes(reference)->excludes("--steps")->excludes("--start");
  CLI::Option* resume =
      add_command(command, "--resume", options->resume, "A shell command that goes on from the job's first checkpoint");
  resume->excludes(reference)->excludes(baseline);
  CLI::Option* alone =
      command.add_flag("--no-reference", options->no_reference, "Judge the job alone, as inspect does");
  alone->excludes(reference)->excludes(baseline)->excludes(resume);
  add_repeated(command, "--own", options->own,
               "Each run keeps its own weights, optimizer, settings, batches, rng or routing")
      ->type_name("PIN,...")
      ->excludes(resume)
      ->excludes(alone);
  add_path(command, "--map", options->map, "Pairs the parameters whose names or shapes differ in the two runs");
  add_judging_flags(command, *options, invocation);
  on_command(command, invocation, [options, &invocation] { return check(*options, invocation); });
}

}  // namespace gradparity::cli
