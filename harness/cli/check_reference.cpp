#include "harness/cli/checks.h"
#include "harness/core/error.h"
#include "harness/diagnose/decision/pinned_reference.h"
#include "harness/diagnose/judge.h"

namespace gradparity::cli {
namespace {

using capture::Capture;

struct JudgedAlone {
  Capture capture;
  diagnose::Judgement judgement;
};

report::Run without_layout() {
  return {.layout = "unknown",
          .judgement = diagnose::Judgement::without_verdict(
              {diagnose::Reason::unknown_axis_role,
               "the ranks hold or get tensors of different shapes, and nothing says how they make up one model; name a "
               "pipeline's axis with --role dp=pipeline, or record the loop with gradparity.record and placement="})};
}

class Check {
 public:
  Check(Runs& runs, launch::Job job, const CheckOptions& options)
      : runs_(runs), options_(options), job_(std::move(job)), overrides_(options.overrides()) {}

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

 private:
  // Records the job, and then its reference. The verdict is that of `diff` on the two, or of `inspect` on the job
  // alone.
  report::Run attempt() {
    job_.recording.saves_pins = !options_.no_reference;
    job_.capture_name = name_of("candidate");
    const launch::RecordedRun outcome = runs_.record(job_);
    const bool may_be_misread = outcome.has_unexplained_axis && !outcome.problem;
    const auto alone = judge_alone(outcome.capture, may_be_misread);
    const bool has_passed = alone && alone->judgement.verdict == diagnose::Verdict::pass;
    if (may_be_misread && !has_passed && infer_layout(outcome)) return attempt();
    report::Run result = alone ? run_of(alone->capture, alone->judgement) : without_layout();
    result.captures["candidate"] = runs_.kept_as(name_of("candidate"));
    if (!alone || outcome.problem) return result;
    const Capture& candidate = alone->capture;
    if (!options_.no_reference && diagnose::decision::wants_reference(result.judgement)) {
      const Capture reference = Capture::open(record_reference(candidate, outcome, result.judgement));
      result.captures["reference"] = runs_.kept_as(name_of("reference"));
      result.judgement = diagnose::judge(reference, candidate, {.overrides = overrides_});
      const bool is_its_own = options_.reference.empty() && candidate.first_step()->ranks() == 1;
      if (is_its_own && result.judgement.verdict == diagnose::Verdict::pass) {
        result.judgement.warnings.emplace_back(
            "the job is one process, so it was compared with itself; give the command that starts several");
      }
    }
    result.judgement.notes.push_back(describe_choices(candidate));
    return result;
  }

  // Nothing if an axis may be misread, and the ranks' files do not fit together. No --ignore is allowed to hide that.
  std::optional<JudgedAlone> judge_alone(const Path& folder, bool may_be_misread) const {
    JudgedAlone alone;
    try {
      alone.capture = Capture::open(folder);
      if (may_be_misread) alone.judgement = diagnose::judge(alone.capture);
    } catch (const InputError&) {
      if (may_be_misread) return std::nullopt;
      throw;
    }
    if (!may_be_misread || !overrides_.empty()) alone.judgement = diagnose::judge(alone.capture, overrides_);
    return alone;
  }

  // One process is started as far as its model, whose shapes may show that the job is cut by hand.
  bool infer_layout(const launch::RecordedRun& recorded) {
    if (options_.no_reference) return false;
    launch::Job job = reference_for(recorded);
    job.name = "one process, to see the whole model";
    job.recording.plan = {{"infers_layout", true}};
    job_.recording.layout = launch::record_job(runs_.runner(), job).layout;
    if (job_.recording.layout.is_null()) return false;
    launch::say("the job is sharded by hand, so it is recorded again with the layout that was inferred");
    return true;
  }

  launch::Job reference_for(const launch::RecordedRun& recorded) const {
    const bool given = !options_.reference.empty();
    const Strings command =
        given ? options_.other_command() : launch::as_one_process(job_.command, !recorded.device.empty());
    launch::Job job{"the reference",
                    name_of("reference"),
                    command,
                    {.every_module = job_.recording.every_module,
                     .shows_draws = job_.recording.shows_draws,
                     .one_gpu = job_.recording.one_gpu,
                     .other_command = given,
                     .own = job_.recording.own,
                     .names = job_.recording.names,
                     .candidate = recorded.capture,
                     .one_process = !given,
                     .device = recorded.device},
                    job_.timeout};
    job.part = given ? options_.other_part() : "";
    return job;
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
    return runs_.record(job).capture;
  }

  // Whether the last attempt has recorded one.
  bool has_reference() const {
    const launch::RecordedRun* found = runs_.find(name_of("reference"));
    return found != nullptr && !found->problem;
  }

  bool lacks_draws() const {
    const Capture reference = Capture::open(runs_.find(name_of("reference"))->capture);
    return std::ranges::count(reference.last_step()->first().caveats, "rng", &capture::Remark::code) > 0;
  }

  std::string name_of(const char* role) const { return (job_.recording.every_module ? kFiner : "") + role; }

  Runs& runs_;
  const CheckOptions& options_;
  launch::Job job_;
  std::vector<diagnose::Override> overrides_;
};

}  // namespace

report::Run check_with_reference(Runs& runs, launch::Job job, const CheckOptions& options) {
  job.recording.other_command = !options.reference.empty();
  return Check(runs, std::move(job), options).judge_job();
}

}  // namespace gradparity::cli
