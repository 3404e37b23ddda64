#include <algorithm>

#include "harness/cli/job_flags.h"
#include "harness/cli/judging.h"
#include "harness/diagnose/decision/axes.h"
#include "harness/diagnose/decision/course.h"
#include "harness/diagnose/decision/pairing.h"
#include "harness/diagnose/judge.h"
#include "harness/launch/one_process.h"
#include "harness/launch/out_folder.h"
#include "harness/report/privacy.h"
#include "harness/report/targets.h"

namespace gradparity::cli {
namespace {

using capture::Capture;
using diagnose::Judgement;

const std::string kFiner = "finer-";
const Strings kCaptures{"candidate", "reference", kFiner + "candidate", kFiner + "reference"};

struct CheckOptions : JobOptions, JudgingOptions {
  std::string reference;
  bool no_reference = false;
};

std::string describe_choices(const Capture& capture, bool finer) {
  const auto step = capture.step(capture.steps().front());
  const std::size_t blocks = step->keys(capture::Kind::activation).size() -
                             (step->has(key_of(capture::Kind::activation, capture::kWholeModel)) ? 1 : 0);
  return fmt::format("it recorded {}, as {}{}", diagnose::decision::span_of_steps(capture),
                     step->has_sketches() ? "sketches" : "whole tensors",
                     blocks > 0 ? ", with the outputs of " + counted(blocks, finer ? "module" : "block") : "");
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
    report::Run result = judge_job();
    result.protection = protection_;
    if (!protection_.empty()) result.judgement.notes.push_back(launch::describe_protection(protection_));
    return result;
  }

 private:
  report::Run judge_job() {
    report::Run result = attempt();
    if (!is_unexplained(result) || !result.captures.contains("reference")) return result;

    launch::say("no rule fits, so both runs are recorded once more, with every module");
    finer_ = true;
    report::Run finer = attempt();
    const bool narrowed = finer.judgement.verdict == diagnose::Verdict::fail && finer.captures.contains("reference");
    report::Run& better = narrowed ? finer : result;
    better.judgement.notes.emplace_back(
        narrowed ? "the first runs left the difference unexplained, so these recorded every module"
                 : "a second pair of runs, which recorded every module, did not narrow it down" +
                       (finer.judgement.reason.empty() ? "" : ": " + finer.judgement.reason));
    return std::move(better);
  }

  static bool is_unexplained(const report::Run& run) {
    return !run.judgement.findings.empty() && run.judgement.findings[0].cause == "unexplained";
  }

  Path path_of(const std::string& name) const { return out_ / ((finer_ ? kFiner : "") + name); }

  launch::Job new_job() const {
    launch::Job job = job_;
    job.settings["finer"] = finer_;
    return job;
  }

  report::Run attempt() {
    launch::Job job = new_job();
    job.settings["feeds"] = !options_.no_reference;
    notes_.clear();
    const launch::Outcome outcome = record(job, "candidate");
    if (!outcome.problem.empty()) return {.layout = "job", .judgement = {.reason = outcome.problem}};

    const Capture candidate = Capture::open(path_of("candidate"));
    report::Run result = run_of(candidate, diagnose::judge_alone(candidate, overrides_));
    result.captures["candidate"] = path_of("candidate").string();
    const bool understood = diagnose::decision::misread_axis(*candidate.step(candidate.steps().front())).empty();
    if (!options_.no_reference && understood && diagnose::decision::wants_reference(result.judgement))
      compare(candidate, outcome.capture, result);
    notes_.insert(notes_.begin(), describe_choices(candidate, finer_));
    std::ranges::move(notes_, std::back_inserter(result.judgement.notes));
    return result;
  }

  launch::Outcome record(const launch::Job& job, const std::string& name) {
    launch::Outcome outcome = launch::record_job(runner_, job);
    launch::keep_run(outcome.capture, outcome.log, path_of(name));
    if (protection_.empty() || outcome.protection == "diverted") protection_ = outcome.protection;
    if (!outcome.problem.empty() && !outcome.again) launch::show_output(job, outcome);
    notes_.insert(notes_.end(), outcome.notes.begin(), outcome.notes.end());
    return outcome;
  }

  launch::Job reference_job(const Capture& candidate, const Path& recorded) const {
    launch::Job job = new_job();
    const bool given = !options_.reference.empty();
    job.name = "the reference";
    job.command = given ? Strings{"sh", "-c", options_.reference} : launch::as_one_process(job.command);
    job.settings.erase("roles");  // of the job's axes
    job.settings.update({{"candidate", recorded.string()},
                         {"steps", candidate.steps().size()},
                         {"sketch", candidate.step(candidate.steps().front())->has_sketches()},
                         {"one_process", !given}});
    return job;
  }

  void compare(const Capture& candidate, const Path& recorded, report::Run& result) {
    launch::Job job = reference_job(candidate, recorded);
    launch::Outcome outcome = record(job, "reference");
    if (outcome.again && !launch::is_interrupted()) {
      launch::say("the reference accumulates in place of the ranks, so it gets their microbatches in turn");
      job.settings["in_turn"] = true;
      outcome = record(job, "reference");
    }
    if (!outcome.problem.empty()) {
      result.judgement = diagnose::decision::without_reference(std::move(result.judgement), outcome.problem);
      return;
    }
    result.captures["reference"] = path_of("reference").string();
    Judgement compared = diagnose::judge(Capture::open(path_of("reference")), candidate, {.overrides = overrides_});
    result.judgement =
        diagnose::decision::with_reference(std::move(result.judgement), std::move(compared), outcome.doubts);
  }

  const CheckOptions& options_;
  launch::Job job_;
  std::vector<diagnose::Override> overrides_;
  Path out_;
  launch::Runner runner_;
  std::string protection_;  // the weakest that a run had
  Strings notes_;
  bool finer_ = false;
};

int check(const CheckOptions& options, const Invocation& invocation) {
  report::check(options.outputs);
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
