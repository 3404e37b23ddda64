
#include "harness/cli/commands.h"
#include "harness/core/error.h"
#include "harness/core/text.h"
#include "harness/diagnose/decision/pinned_reference.h"
#include "harness/diagnose/judge.h"
#include "harness/launch/job.h"
#include "harness/launch/out_folder.h"
#include "harness/report/outputs.h"

namespace gradparity::cli {
namespace {

using capture::Capture;

const std::string kFiner = "finer-";
const Strings kCaptures{"candidate", "reference", kFiner + "candidate", kFiner + "reference"};

struct CheckOptions : JobOptions, JudgingOptions {
  std::string reference;
  bool no_reference = false;
};

std::string describe_choices(const Capture& capture) {
  const auto step = capture.step(capture.steps().front());
  const std::size_t modules = step->keys(capture::Kind::activation).size() -
                              (step->has(key_of(capture::Kind::activation, capture::kWholeModel)) ? 1 : 0);
  return fmt::format("it recorded {}, as {}{}", list_steps(capture.steps()),
                     step->has_sketches() ? "sketches" : "whole tensors",
                     modules > 0 ? ", with the outputs of " + counted(modules, "module") : "");
}

// Whether the ranks' files fit together.
bool has_one_layout(const Path& folder) {
  try {
    diagnose::judge(Capture::open(folder), std::vector<diagnose::Override>{});
  } catch (const InputError&) {
    return false;
  }
  return true;
}

class Check {
 public:
  Check(const CheckOptions& options, const Invocation& invocation)
      : options_(options),
        job_(options.job(invocation)),
        overrides_(options.overrides()),
        out_(options.out),
        runner_(out_, "--out", launch::Sharing::alone) {}

  report::Run run() {
    for (const std::string& name : kCaptures) launch::check_is_ours(out_ / name);
    for (const std::string& name : kCaptures) launch::remove_kept_run(out_ / name);
    report::Run result;
    try {
      result = judge_job();
    } catch (const std::exception&) {
      keep_runs();
      throw;
    }
    keep_runs();
    for (const auto& [name, outcome] : runs_) {  // the weakest that any had
      if (result.protection.empty() || outcome.protection == "diverted") result.protection = outcome.protection;
    }
    if (!result.protection.empty()) result.judgement.notes.push_back(launch::describe_protection(result.protection));
    return result;
  }

 private:
  report::Run judge_job() {
    report::Run result = attempt();
    if (result.judgement.reason_code == diagnose::Reason::reference_differs && lacks_draws()) {
      launch::say("the reference cannot be given the job's random numbers, so both run again with plainer kernels");
      job_.recording.shows_draws = true;
      result = attempt();
      result.judgement.notes.emplace_back(
          "the job's own kernels hide random numbers that the reference needs, so both runs used PyTorch's math "
          "attention and Inductor's fallback_random");
    }
    const auto& findings = result.judgement.findings;
    if (findings.empty() || findings[0].cause != diagnose::Cause::unexplained || !has_reference()) return result;

    launch::say("no rule fits, so both runs are recorded once more, with every module");
    job_.recording.every_module = true;
    report::Run finer = attempt();
    const bool narrowed = finer.judgement.verdict == diagnose::Verdict::fail && has_reference();
    report::Run& better = narrowed ? finer : result;
    better.judgement.notes.emplace_back(
        narrowed ? "the first runs left the difference unexplained, so these recorded every module"
                 : "a second pair of runs, which recorded every module, did not narrow it down" +
                       (finer.judgement.reason.empty() ? "" : ": " + finer.judgement.reason));
    return std::move(better);
  }

  // Record, record, judge. The verdict is that of `diff` on the two folders, or of `inspect` where there is one.
  report::Run attempt() {
    job_.recording.saves_pins = !options_.no_reference;
    job_.capture_name = name_of("candidate");
    const launch::RecordedRun outcome = record(job_);
    const bool may_be_misread = outcome.has_unexplained_axis && !outcome.problem;
    report::Run result;
    try {
      const Capture capture = Capture::open(outcome.capture);
      result = run_of(capture, diagnose::judge(capture, overrides_));
    } catch (const InputError&) {
      if (!may_be_misread || has_one_layout(outcome.capture)) throw;
      result.layout = "unknown";
      result.judgement = diagnose::Judgement::without_verdict(
          {diagnose::Reason::unknown_axis_role,
           "the ranks hold or get tensors of different shapes, and nothing says how they make up one model; name a "
           "pipeline's axis with --role dp=pipeline, or record the loop with gradparity.record and placement="});
    }
    if (may_be_misread && result.judgement.verdict != diagnose::Verdict::pass && infer_layout(outcome))
      return attempt();
    result.captures["candidate"] = out_ / name_of("candidate");
    if (outcome.problem || result.precision.empty()) return result;
    const Capture candidate = Capture::open(outcome.capture);
    if (!options_.no_reference && diagnose::decision::wants_reference(result.judgement)) {
      const Capture reference = Capture::open(record_reference(candidate, outcome, result.judgement));
      result.captures["reference"] = out_ / name_of("reference");
      result.judgement = diagnose::judge(reference, candidate, {.overrides = overrides_});
    }
    result.judgement.notes.push_back(describe_choices(candidate));
    return result;
  }

  // One process is started as far as its model, whose shapes may show that the job is cut by hand.
  bool infer_layout(const launch::RecordedRun& recorded) {
    if (options_.no_reference) return false;
    launch::Job job = reference_for(recorded);
    job.name = "one process, to see the whole model";
    job.recording.plan = {{"infers_layout", true}};
    job_.recording.layout = launch::record_job(runner_, job).layout;
    if (job_.recording.layout.is_null()) return false;
    launch::say("the job is sharded by hand, so it is recorded again with the layout that was inferred");
    return true;
  }

  launch::Job reference_for(const launch::RecordedRun& recorded) const {
    const bool given = !options_.reference.empty();
    const Strings command = given ? Strings{"sh", "-c", options_.reference}
                                  : launch::as_one_process(job_.command, !recorded.device.empty());
    return {"the reference",
            name_of("reference"),
            command,
            {.every_module = job_.recording.every_module,
             .shows_draws = job_.recording.shows_draws,
             .candidate = recorded.capture,
             .one_process = !given,
             .device = recorded.device},
            job_.timeout};
  }

  Path record_reference(const Capture& candidate, const launch::RecordedRun& recorded,
                        const diagnose::Judgement& alone) {
    launch::Job job = reference_for(recorded);
    job.recording.start = candidate.steps().front();
    job.recording.steps = std::ssize(candidate.steps());
    job.recording.factor = alone.steps.empty() ? std::nullopt : alone.steps[0].balance_factor;
    // A joined step may be dropped, and only the reference can tell whether it does the same on purpose.
    if (!alone.findings.empty() && alone.findings[0].step == candidate.steps().back())
      job.recording.plan = {{"unjoined_because", "the job's last step shows a fault by itself"}};
    launch::RecordedRun outcome = record(job);
    // Each plan adds to the one before, so there are few.
    while (!outcome.next_plan.is_null() && outcome.next_plan != job.recording.plan && !launch::is_interrupted()) {
      launch::say("the reference has to take the job's microbatches in another way, so it starts again");
      job.recording.plan = outcome.next_plan;
      outcome = record(job);
    }
    return outcome.capture;
  }

  launch::RecordedRun record(const launch::Job& job) {
    launch::RecordedRun outcome = launch::record_job(runner_, job);
    runs_[job.capture_name] = outcome;
    if (outcome.problem && outcome.next_plan.is_null()) launch::show_output(job, outcome);
    return outcome;
  }

  // Only now, so that the reference finds the same files as the job did.
  void keep_runs() const {
    for (const auto& [name, outcome] : runs_) launch::keep_run(outcome.capture, outcome.log, out_ / name);
  }

  // In the last attempt.
  bool has_reference() const {
    const auto found = runs_.find(name_of("reference"));
    return found != runs_.end() && !found->second.problem;
  }

  bool lacks_draws() const {
    const Capture reference = Capture::open(runs_.at(name_of("reference")).capture);
    return std::ranges::count(reference.step(reference.steps().back())->first().caveats, "rng",
                              &capture::Remark::code) > 0;
  }

  std::string name_of(const char* role) const { return (job_.recording.every_module ? kFiner : "") + role; }

  const CheckOptions& options_;
  launch::Job job_;
  std::vector<diagnose::Override> overrides_;
  Path out_;
  launch::Runner runner_;
  std::map<std::string, launch::RecordedRun> runs_;  // by the name of the capture
};

int check(const CheckOptions& options, const Invocation& invocation) {
  const report::Targets targets(options.outputs);
  for (const std::string& word : invocation.user_command) targets.spare(word, "a file of your command");
  for (const std::string& name : kCaptures) targets.keep_out_of(Path(options.out) / name);
  report::Run run = Check(options, invocation).run();
  return publish_run(std::move(run), options, invocation, report::anonymous_command(invocation.user_command));
}

}  // namespace

void add_check(CLI::App& app, Invocation& invocation) {
  CLI::App& command = *app.add_subcommand("check", "Check the training command after --, as it is");
  const auto options = std::make_shared<CheckOptions>();
  options->out = "gradparity-check";
  add_path(command, "--out", options->out, "The folder for the captures (default gradparity-check)")->type_name("DIR");
  add_job_flags(command, *options);
  CLI::Option* reference = command.add_option("--reference", options->reference,
                                              "A shell command to compare with, in place of the same as one process");
  reference->type_name("COMMAND");
  command.add_flag("--no-reference", options->no_reference, "Judge the job alone, as inspect does")
      ->excludes(reference);
  add_judging_flags(command, *options, invocation);
  on_command(command, invocation, [options, &invocation] { return check(*options, invocation); });
}

}  // namespace gradparity::cli
