#include "harness/cli/commands.h"
#include "harness/diagnose/sample_judge.h"
#include "harness/launch/out_folder.h"
#include "harness/launch/spool.h"
#include "harness/report/outputs.h"
#include "harness/report/terminal.h"

namespace gradparity::cli {
namespace {

using diagnose::Reason;
using diagnose::Verdict;
using Clock = std::chrono::steady_clock;

constexpr const char* kKept = "candidate";  // the folder, in --out, of the sample that the report shows

struct WatchOptions : JudgingOptions, JobOptions {
  std::optional<Index> every;
  bool stops = false;
};

// Judges the samples as they come. No error of its own gets out, as the job must go on.
class Observer {
 public:
  Observer(launch::Spool& spool, const WatchOptions& options, const Invocation& invocation)
      : spool_(spool), options_(options), invocation_(invocation), judge_(options.overrides()) {}

  // Returns whether there is a finding.
  bool catch_up(bool job_has_ended) {
    guarded([&] {
      // A few at a time, so that findings are not held back while more samples come.
      for (int turn = 0; job_has_ended || turn < kSamplesPerTurn; ++turn) {
        const auto sample = spool_.next_sample(job_has_ended);
        if (!sample) break;
        guarded([&] { take(*sample); });
      }
      if (job_has_ended || Clock::now() > next_look_) look_for_failures();
    });
    if (!job_has_ended && is_stale_ && Clock::now() > next_draft_) guarded([&] { save_draft(); });
    return has_failed_;
  }

  // `ending` withholds a pass, if the job has not ended well.
  report::Run result(const diagnose::Doubt& ending) const {
    report::Run run = run_;
    diagnose::Judgement& judgement = run.judgement = judge_.judgement(spool_.steps_taken());
    if (const Index count = spool_.partial_steps(); count > 0)
      judgement.notes.push_back(counted(count, "further step") +
                                " could not be judged, as only some ranks had sampled");
    if (!failure_.empty() && (has_failed_ || ending)) judgement.warnings.push_back(failure_);
    if (has_failed_) return run;
    if (ending) {
      judgement.withhold(*ending);
    } else if (!failure_.empty()) {
      judgement.withhold({Reason::not_recordable, failure_});
    } else if (judgement.samples.empty()) {
      judgement.withhold(why_no_sample());
    }
    return run;
  }

 private:
  static constexpr int kSamplesPerTurn = 16;

  void guarded(const auto& work) {
    try {
      work();
    } catch (const std::exception& error) {
      lose(without_trace(error.what()));
    }
  }

  void lose(const std::string& why) {
    if (!failure_.empty()) return;
    failure_ = "some steps could not be checked: " + why;
    launch::say(failure_ + "; the job goes on");
    is_stale_ = true;
  }

  // Each look reads a file for each rank.
  void look_for_failures() {
    next_look_ = Clock::now() + std::chrono::seconds(10);
    has_processes_ = spool_.has_processes();
    if (const std::string why = spool_.failure(); !why.empty()) lose(why);
  }

  diagnose::NoVerdict why_no_sample() const {
    if (spool_.partial_steps() > 0)
      return {Reason::missing_data, "no step was sampled by all ranks; --out must be a folder that all nodes share"};
    return {Reason::no_optimizer_step,
            has_processes_
                ? "the job ended before an optimizer took a step"
                : "no process of the job made a PyTorch optimizer. If one does, see that it runs Python 3.10 "
                  "or later, does not reset PYTHONPATH, and can write to --out"};
  }

  void take(const Path& folder) {
    const auto sample = capture::Capture::open(folder);
    const std::vector<diagnose::Finding> fresh = judge_.add(sample);
    has_failed_ = has_failed_ || !fresh.empty();
    is_stale_ = true;
    if (judge_.shows_the_last()) run_ = run_of(sample, {});
    if (!fresh.empty()) {
      report::Run found = run_of(sample, {.verdict = Verdict::fail, .findings = fresh});
      for (const report::Block& block : report::blocks_of(found))
        std::fputs(("\n" + report::to_terminal(block, {.verbose = true}) + "\n").c_str(), stderr);
      next_draft_ = {};
    }
    if (!judge_.shows_the_last()) return;
    const Path kept = Path(options_.out) / kKept;
    launch::keep_run(folder, "The job has printed its output itself.\n", kept);
    run_.captures = {{"candidate", kept}};
  }

  // If this process is killed, the file that stays must not say that the job passed.
  void save_draft() {
    const Clock::time_point start = Clock::now();
    const diagnose::NoVerdict running{Reason::ended_early, "the job had not ended when this was written"};
    report::save_draft(report_of(result(running), invocation_, name_of_job(invocation_)), options_.outputs);
    is_stale_ = false;
    next_draft_ = Clock::now() + std::chrono::seconds(1) + 100 * (Clock::now() - start);
  }

  launch::Spool& spool_;
  const WatchOptions& options_;
  const Invocation& invocation_;
  diagnose::SampleJudge judge_;
  report::Run run_{.layout = "job"};
  std::string failure_;
  bool has_failed_ = false, has_processes_ = false;
  bool is_stale_ = true;  // the report on the disk, which at first may be an earlier job's
  Clock::time_point next_look_, next_draft_;
};

int follow(launch::Runner& runner, const Strings& command, const WatchOptions& options) {
  launch::Nodes& nodes = *runner.nodes();
  const auto start = nodes.next(launch::is_interrupted);
  const launch::Child job{command, start ? start->environment : decltype(start->environment){},
                          [&] { return nodes.is_stopped(); }};
  if (launch::is_interrupted()) return kNoVerdict;
  const launch::Exit exit = launch::run_in_the_open(job, options.outputs.take_standard_output());
  return exit.code != 0 && !exit.was_stopped ? exit.code : runner.exit_code_of_leader();
}

int watch(const WatchOptions& options, const Invocation& invocation) {
  const launch::Job job = job_to_judge(options, options, invocation, report::Targets(options.outputs), {kKept});
  launch::Runner runner(options.out, "--out", sharing_for(job.command));
  if (runner.follows()) return follow(runner, job.command, options);
  launch::remove_kept_run(Path(options.out) / kKept);

  launch::Spool spool(runner.work(), options.every, job.recording.roles);
  Observer observer(spool, options, invocation);
  if (runner.nodes() != nullptr) runner.nodes()->announce({.environment = spool.environment()});
  const auto must_stop = [&] { return observer.catch_up(false) && options.stops; };
  const launch::Exit exit =
      launch::run_in_the_open({job.command, spool.environment(), must_stop}, options.outputs.take_standard_output());
  if (!exit.was_stopped) observer.catch_up(true);

  const bool has_crashed = exit.code != 0 && !exit.was_stopped;
  const diagnose::NoVerdict crash{Reason::run_failed, fmt::format("the job failed (exit {})", exit.code)};
  report::Run run = observer.result(has_crashed ? diagnose::Doubt(crash) : std::nullopt);
  if (exit.was_stopped) run.judgement.notes.emplace_back("--stop has ended the job");
  if (has_crashed && run.judgement.verdict == Verdict::fail) run.judgement.notes.push_back(crash.text);
  int code = report::exit_code(run.judgement.verdict);
  try {
    if (runner.nodes() != nullptr && exit.was_stopped) runner.nodes()->stop();
    publish_run(std::move(run), options, invocation, name_of_job(invocation));
    if (runner.nodes() != nullptr) runner.nodes()->conclude(code);
  } catch (const InputError& error) {
    launch::say(error.what());
    code = code == kParity ? kNoVerdict : code;
  }
  return has_crashed ? exit.code : code;
}

}  // namespace

void add_watch(CLI::App& app, Invocation& invocation) {
  CLI::App& command =
      *app.add_subcommand("watch", "Let the training command after -- run, and check some of its steps");
  const auto options = std::make_shared<WatchOptions>();
  options->out = "gradparity-watch";
  const auto take_every = [options](Index count) {
    if (count == 0) throw InputError("--every 0: give at least 1");
    options->every = count;
  };
  add_count(command, "--every", take_every, "Sample two steps in so many (default: what takes 0.2% of the time)");
  command.add_flag("--stop", options->stops, "End the job at the first finding");
  add_path(command, "--out", options->out, "The folder for the samples (default gradparity-watch)")->type_name("DIR");
  add_role_flag(command, *options);
  add_judging_flags(command, *options, invocation);
  on_command(command, invocation, [options, &invocation] { return watch(*options, invocation); });
}

}  // namespace gradparity::cli
