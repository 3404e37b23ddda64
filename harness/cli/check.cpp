#include <algorithm>

#include "harness/cli/judging.h"
#include "harness/cli/launch/flags.h"
#include "harness/cli/launch/one_process.h"
#include "harness/diagnose/decision/axes.h"
#include "harness/diagnose/decision/course.h"
#include "harness/diagnose/decision/pairing.h"
#include "harness/diagnose/judge.h"
#include "harness/report/privacy.h"
#include "harness/report/targets.h"

namespace gradparity::cli {
namespace {

namespace fs = std::filesystem;
using capture::Capture;
using diagnose::Judgement;

const std::string kFiner = "finer-";
const Strings kCaptures{"candidate", "reference", kFiner + "candidate", kFiner + "reference"};

struct CheckOptions : launch::JobOptions, JudgingOptions {
  std::string reference;
  bool no_reference = false;
};

// Removes what an earlier check left in the folder, and nothing else.
void clear_earlier(const Path& out) {
  if (const auto kept = launch::abandoned_files(out)) {
    throw InputError(
        "--out {}: a check that was killed had set files of yours aside in {}; put back those that you need, and "
        "remove it",
        out.string(), kept->string());
  }
  for (const std::string& name : kCaptures) capture::check_replaceable(out / name);
  for (const std::string& name : kCaptures) {
    std::error_code ignored;
    fs::remove_all(out / name, ignored);
    fs::remove_all(out / (name + ".log"), ignored);
  }
}

// A rank that was killed leaves its unfinished file.
void remove_parts(const Path& folder) {
  std::error_code ignored;
  for (const auto& item : fs::directory_iterator(folder, ignored)) {
    if (item.path().extension() == ".part") fs::remove(item.path(), ignored);
  }
}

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
      : options_(options), invocation_(invocation), overrides_(options.overrides()), out_(options.out) {}

  report::Run run() {
    clear_earlier(out_);
    const launch::Launcher launcher(out_);
    report::Run result = attempt(launcher);
    if (!is_unexplained(result) || !result.captures.contains("reference")) return result;

    launch::say("no rule fits, so both runs are recorded once more, with every module");
    finer_ = true;
    report::Run finer = attempt(launcher);
    const bool narrowed = finer.judgement.verdict == diagnose::Verdict::fail && finer.captures.contains("reference");
    report::Run& better = narrowed ? finer : result;
    better.judgement.notes.emplace_back(
        narrowed ? "the first runs left the difference unexplained, so these recorded every module"
                 : "a second pair of runs, which recorded every module, did not narrow it down" +
                       (finer.judgement.reason.empty() ? "" : ": " + finer.judgement.reason));
    return std::move(better);
  }

 private:
  static bool is_unexplained(const report::Run& run) {
    return !run.judgement.findings.empty() && run.judgement.findings[0].cause == "unexplained";
  }

  Path path_of(const std::string& name) const { return out_ / ((finer_ ? kFiner : "") + name); }

  launch::Job job_for(const std::string& name) const {
    launch::Job job = options_.job(invocation_, path_of(name));
    job.log = path_of(name + ".log");
    job.settings["finer"] = finer_;
    return job;
  }

  report::Run attempt(const launch::Launcher& launcher) {
    launch::Job job = job_for("candidate");
    job.settings["feeds"] = !options_.no_reference;
    notes_.clear();
    const launch::Outcome outcome = launch(launcher, job);
    if (!outcome.problem.empty()) return {.layout = "job", .judgement = {.reason = outcome.problem}};

    const Capture candidate = Capture::open(path_of("candidate"));
    report::Run result = run_of(candidate, diagnose::judge_alone(candidate, overrides_));
    result.captures["candidate"] = path_of("candidate").string();
    const bool understood = diagnose::decision::misread_axis(*candidate.step(candidate.steps().front())).empty();
    if (!options_.no_reference && understood && diagnose::decision::wants_reference(result.judgement))
      compare(launcher, candidate, result);
    notes_.insert(notes_.begin(), describe_choices(candidate, finer_));
    std::ranges::move(notes_, std::back_inserter(result.judgement.notes));
    return result;
  }

  launch::Outcome launch(const launch::Launcher& launcher, const launch::Job& job) {
    launch::Outcome outcome = launcher.run(job);
    remove_parts(job.settings["out"].get<std::string>());
    if (!outcome.problem.empty() && !outcome.again) launch::show_output(job, outcome);
    notes_.insert(notes_.end(), outcome.notes.begin(), outcome.notes.end());
    return outcome;
  }

  launch::Job reference_job(const Capture& candidate) const {
    launch::Job job = job_for("reference");
    const bool given = !options_.reference.empty();
    job.name = "the reference";
    job.command = given ? Strings{"sh", "-c", options_.reference} : launch::as_one_process(job.command);
    job.settings.erase("roles");  // of the job's axes
    job.settings.update({{"candidate", fs::absolute(path_of("candidate")).string()},
                         {"steps", candidate.steps().size()},
                         {"sketch", candidate.step(candidate.steps().front())->has_sketches()},
                         {"one_process", !given},
                         {"overwrite", true}});
    return job;
  }

  void compare(const launch::Launcher& launcher, const Capture& candidate, report::Run& result) {
    launch::Job job = reference_job(candidate);
    launch::Outcome outcome = launch(launcher, job);
    if (outcome.again && !outcome.interrupted) {
      launch::say("the reference accumulates in place of the ranks, so it gets their microbatches in turn");
      job.settings["in_turn"] = true;
      outcome = launch(launcher, job);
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
  const Invocation& invocation_;
  std::vector<diagnose::Override> overrides_;
  Path out_;
  Strings notes_;
  bool finer_ = false;
};

int check(const CheckOptions& options, const Invocation& invocation) {
  report::check(options.outputs);
  const report::Targets targets(options.outputs);
  for (const std::string& word : invocation.user_command) targets.spare(word, "a file of your command");
  for (const std::string& name : kCaptures) targets.keep_out_of(Path(options.out) / name);
  return publish_run(Check(options, invocation).run(), options, invocation,
                     report::anonymous_command(invocation.user_command));
}

}  // namespace

void add_check(CLI::App& app, Invocation& invocation) {
  CLI::App& command = *app.add_subcommand("check", "Check the training command after --, as it is");
  const auto options = std::make_shared<CheckOptions>();
  options->out = "gradparity-check";
  add_path(command, "--out", options->out, "The folder for the captures (default gradparity-check)")->type_name("DIR");
  launch::add_job_flags(command, *options);
  CLI::Option* reference = command.add_option("--reference", options->reference,
                                              "A shell command to compare with, in place of the same as one process");
  reference->type_name("COMMAND");
  command.add_flag("--no-reference", options->no_reference, "Judge the job alone, as inspect does")
      ->excludes(reference);
  add_judging_flags(command, *options, invocation);
  on_command(command, invocation, [options, &invocation] { return check(*options, invocation); });
}

}  // namespace gradparity::cli
