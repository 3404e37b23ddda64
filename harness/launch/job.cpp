#include "harness/launch/job.h"

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <ranges>
#include <sstream>
#include <sys/utsname.h>

#include "harness/capture/capture.h"
#include "harness/core/error.h"

namespace gradparity::launch {
namespace {

namespace fs = std::filesystem;
using Clock = std::chrono::steady_clock;

std::string host_name() {
  utsname names{};
  uname(&names);
  return names.nodename;
}

// In a wheel, and else in an installation or a build tree.
Path find_startup() {
  const Path program = isolation::own_program(), root = program.parent_path().parent_path();
  for (const Path& folder : {root / "startup", root / "share/gradparity/python/gradparity/startup"}) {
    if (fs::exists(folder / "sitecustomize.py")) return folder;
  }
  throw Unavailable("the recorder is not installed beside {}; install gradparity with pip, or build it anew",
                    program.string());
}

// What the job's processes last said, the earliest first.
std::vector<Json> read_statuses(const Path& folder) {
  std::vector<Json> statuses;
  for (const auto& item : fs::directory_iterator(folder)) {
    if (item.path().extension() == ".json")
      statuses.push_back(parse_json(read_file(item.path(), 1 << 20), item.path().string()));
  }
  std::ranges::sort(statuses, {}, [](const Json& status) { return status["time"].get<double>(); });
  return statuses;
}

const Json* first_in(const std::vector<Json>& statuses, std::string_view state) {
  const auto found = std::ranges::find_if(statuses, [&](const Json& status) { return status["state"] == state; });
  return found == statuses.end() ? nullptr : &*found;
}

// A rank that raises once the others are done, as when their connection closes, has still left no capture.
bool is_done(const std::vector<Json>& statuses) {
  return first_in(statuses, "done") != nullptr && first_in(statuses, "recording") == nullptr &&
         first_in(statuses, "failed") == nullptr;
}

// The last lines, without what torchrun says of a worker's end, and without the tracebacks of the ranks that fail
// because the first one has. Both are long and add nothing.
std::string end_of(std::string output, const Json* raised) {
  constexpr int kLines = 40;
  std::size_t own = output.find("Sending process");
  own = std::min({own, output.find("failed (exitcode"), output.find("death signal, shutting down")});
  if (raised != nullptr) {
    const auto text = (*raised)["text"].get<std::string>();  // as printed, up to where it was shortened
    own = std::min(own, output.find("Traceback (most recent", output.find(text.substr(0, text.find("...")))));
  }
  if (own != std::string::npos) output.erase(output.rfind('\n', own) + 1);
  std::size_t start = output.size();
  for (int line = 0; line <= kLines && start != std::string::npos && start > 0; ++line)
    start = output.rfind('\n', start - 1);
  return output.substr(start == std::string::npos ? 0 : start + (start > 0 ? 1 : 0));
}

Json settings_of(const Recording& recording, const Path& work, const Path& capture) {
  return {{"work", work.string()},
          {"out", capture.string()},
          {"start", recording.start},
          {"steps", recording.steps ? Json(*recording.steps) : Json()},
          {"sketch", recording.sketch},
          {"every_module", recording.every_module},
          {"shows_draws", recording.shows_draws},
          {"roles", recording.roles},
          {"one_gpu", recording.one_gpu},
          {"saves_pins", recording.saves_pins},
          {"layout", recording.layout},
          {"candidate", recording.candidate ? Json(recording.candidate->string()) : Json()},
          {"one_process", recording.one_process},
          {"device", recording.device.empty() ? Json() : Json(recording.device)},
          {"factor", recording.factor ? Json(*recording.factor) : Json()},
          {"other_command", recording.other_command},
          {"own", recording.own},
          {"names", recording.names},
          {"keeps_pins", recording.keeps_pins},
          {"baseline", recording.baseline ? Json(recording.baseline->string()) : Json()},
          {"resumes", recording.resumes ? Json(*recording.resumes) : Json()},
          {"plan", recording.plan}};
}

// The steps that a broken run left could pass by themselves. So its capture says what happened, and nothing else.
void leave_only_reason(const Path& folder, const diagnose::NoVerdict& why) {
  fs::remove_all(folder);
  fs::create_directory(folder);
  const capture::Record header{.run = "unrecorded",
                               .recorded_by = std::string(capture::kLauncher),
                               .unrecorded = capture::Remark{name_of(why.code), why.text}};
  write_safetensors(folder / capture::file_name(0, 0), to_safetensors(header));
}

class Watch {
 public:
  Watch(const Job& job, Path statuses) : job_(job), folder_(std::move(statuses)) {}

  Progress progress() {
    const double now = seconds();
    if (now < asked_ + 0.1) return Progress::running;
    asked_ = now;
    statuses_ = read_statuses(folder_);
    if (const Json* status = first_in(statuses_, "recording")) {
      stage_ = fmt::format("{} step {} of {}", (*status)["waiting"] == true ? "runs" : "records",
                           dump((*status)["step"]), (*status)["mesh"].get<std::string>());
      if (furthest_ < (*status)["step"] && ((*status)["waiting"] == false || now > said_ + 1)) show(now);
      furthest_ = std::max(furthest_, (*status)["step"].get<Index>());
    }
    if (now > said_ + 10) show(now);
    timed_out_ = now > job_.timeout;
    if (is_done(statuses_)) return Progress::finished;
    const bool has_failed = first_in(statuses_, "failed") != nullptr || first_in(statuses_, "again") != nullptr;
    return timed_out_ || has_failed ? Progress::given_up : Progress::running;
  }

  RecordedRun outcome(const Result& ending) const {
    // What a process says after SIGTERM is about that.
    const std::vector<Json> statuses = ending.problem == "stopped" ? statuses_ : read_statuses(folder_);
    RecordedRun result{.log = ending.output,
                       .output = end_of(ending.output, first_in(statuses, "raised")),
                       .protection = ending.protection};
    result.problem = why_not_done(statuses, ending);
    const auto is_unsaved = [](const Json& status) { return status.contains("unsaved"); };
    const auto is_rank = [](const Json& status) { return status["state"] == "recording" || status["state"] == "done"; };
    auto ranks = statuses | std::views::filter(is_rank);
    const bool has_ended_well = !result.problem || result.problem->code == diagnose::Reason::timed_out;
    if (has_ended_well && !ranks.empty() && std::ranges::all_of(ranks, is_unsaved)) result.problem = no_checkpoint();
    const bool crashed = result.problem && result.problem->code == diagnose::Reason::run_failed;
    for (const Json& status : statuses) {
      if (status["state"] == "again") result.next_plan = status["plan"];
      if (crashed && status.contains("instead")) result.next_plan = status["instead"];
      if (status.contains("layout")) result.layout = status["layout"];
      result.has_unexplained_axis |= status.contains("unexplained");
      if (status.value("bad_input", false)) throw InputError("{}", status["text"].get<std::string>());
      // A reference runs on this node, where the first rank's GPU may be somebody else's.
      if (status.contains("device") && (result.device.empty() || status["host"] == host_name()))
        result.device = status["device"];
    }
    return result;
  }

 private:
  double seconds() const { return std::chrono::duration<double>(Clock::now() - start_).count(); }

  void show(double now) {
    if (!job_.is_quiet) say(fmt::format("{} {} ({:.0f} s)", job_.name, stage_, now));
    said_ = now;
  }

  diagnose::NoVerdict no_checkpoint() const {
    return {
        diagnose::Reason::no_checkpoint,
        fmt::format("{} saved no checkpoint {}. Have it save after a few steps, with torch.save, safetensors or "
                    "torch.distributed.checkpoint",
                    job_.name, timed_out_ ? fmt::format("within --timeout {:g} s", job_.timeout) : "before it ended")};
  }

  std::optional<diagnose::NoVerdict> why_not_done(const std::vector<Json>& statuses, const Result& ending) const {
    using enum diagnose::Reason;
    const auto because = [&](diagnose::Reason code, const std::string& text) {
      return diagnose::NoVerdict{code, job_.name + " " + text};
    };
    if (is_interrupted()) return diagnose::NoVerdict{interrupted, "the check was interrupted"};
    if (!ending.refusal.empty()) return because(files_unprotected, "was stopped: " + ending.refusal);
    if (const Json* failed = first_in(statuses, "failed"))
      return because(failed->contains("no_step") ? no_optimizer_step : not_recordable,
                     "could not be recorded: " + (*failed)["text"].get<std::string>());
    const auto own_error = [](const Json& status) { return status["state"] == "raised" && status["rank"] == true; };
    if (is_done(statuses) && std::ranges::none_of(statuses, own_error)) return std::nullopt;
    const Json* raised = first_in(statuses, "raised");
    const std::string error = raised != nullptr ? ": " + (*raised)["text"].get<std::string>() : "";
    if (timed_out_) {
      return because(timed_out,
                     fmt::format("had not finished after --timeout {:g} s, and it {}{}", job_.timeout, stage_, error));
    }
    if (!ending.problem.empty() || raised != nullptr)
      return because(run_failed,
                     fmt::format("crashed ({}){}", ending.problem.empty() ? "exit 0" : ending.problem, error));
    return because(no_optimizer_step,
                   "ended without a step of a PyTorch optimizer. If it takes one, see that it runs Python 3.10 or "
                   "later, and does not reset PYTHONPATH");
  }

  const Job& job_;
  Path folder_;
  std::vector<Json> statuses_;  // at the last look
  Clock::time_point start_ = Clock::now();
  std::string stage_ = "has not reached its first step";
  Index furthest_ = -1;
  double asked_ = 0, said_ = 0;
  bool timed_out_ = false;
};

RecordedRun record_once(Runner& runner, const Job& job) {
  const Path work = runner.work();
  const bool is_reference = job.recording.candidate.has_value();
  const Path capture = work / job.capture_name;
  const auto prepare = [&] {
    if (!is_reference) fs::remove_all(work / "pins");  // which a reference reads from the last candidate
    for (const Path& folder : {work / "status", capture}) fs::remove_all(folder);
    for (const Path& folder : {work / "status", capture, work / "pins"}) fs::create_directory(folder);
  };
  write_file(work / "job.json", {dump(settings_of(job.recording, work, capture))});
  Watch watch(job, work / "status");
  Command command{.arguments = job.command, .prepare = prepare, .progress = [&] { return watch.progress(); }};
  if (const auto& resumes = job.recording.resumes) command.files = resumes->empty() ? Files::kept : Files::of_the_last;
  command.own_folders = job.own_folders;
  command.part = job.part;
  command.environment = {
      {"GRADPARITY_JOB", work / "job.json"}, {"PYTHONUNBUFFERED", "1"}, {"PYTHONPATH", python_path()}};
  command.environment.insert(job.environment.begin(), job.environment.end());
  if (!job.is_quiet) say(fmt::format("starting {}", job.name));
  RecordedRun outcome = watch.outcome(runner.run(command));
  outcome.capture = capture;
  if (outcome.problem) leave_only_reason(capture, *outcome.problem);
  return outcome;
}

}  // namespace

std::string python_path() {
  const char* path = std::getenv("PYTHONPATH");
  return find_startup().string() + (path != nullptr && *path != '\0' ? std::string(":") + path : "");
}

RecordedRun record_job(Runner& runner, Job job) {
  RecordedRun outcome = record_once(runner, job);
  // Each plan adds to the one before, so there are few.
  while (!outcome.next_plan.is_null() && outcome.next_plan != job.recording.plan && !is_interrupted()) {
    if (!job.is_quiet) say(job.name + " has to take the other run's microbatches in another way, so it starts again");
    job.recording.plan = outcome.next_plan;
    outcome = record_once(runner, job);
  }
  return outcome;
}

Job replaying(Job job, const Path& baseline) {
  const auto stored = capture::Capture::open(baseline);
  const auto first = stored.first_step();
  if (first->first().unrecorded || !first->is_launched() || first->first().made_for || first->first().resumes ||
      stored.steps().back() - first->number() >= std::ssize(stored.steps())) {
    throw InputError("{}: recorded_by: `gradparity record` did not write this capture; record a baseline with that",
                     first->first().source);
  }
  if (const Path pins = capture::pins_folder(baseline); !capture::files_in(pins).empty()) {
    const auto inputs = capture::Capture::open(pins);
    const auto stored_inputs = inputs.first_step();
    if (stored_inputs->first().run != first->first().run || stored_inputs->mesh() != first->mesh())
      throw InputError("{}: run: it is of another recording than the baseline; record that again",
                       stored_inputs->first().source);
  }
  job.recording.baseline = fs::absolute(baseline);
  job.recording.other_command = true;
  job.recording.start = first->number();
  job.recording.steps = std::ssize(stored.steps());
  return job;
}

void show_output(const Job& job, const RecordedRun& outcome) {
  if (outcome.output.empty() || is_interrupted()) return;
  say(fmt::format("the output of {} ends with:", job.name));
  std::istringstream lines(outcome.output);
  for (std::string line; std::getline(lines, line);)
    std::fputs(("  | " + printable(line.substr(line.rfind('\r') + 1)) + "\n").c_str(), stderr);
}

}  // namespace gradparity::launch
