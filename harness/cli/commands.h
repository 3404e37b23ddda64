// The commands, and the flags that they share.
//
// `add_NAME` adds a subcommand with its flags, and gives `on_command` what to do if the user chose it.
#pragma once

#include <functional>
#include <optional>
#include <string>

#include "harness/capture/capture.h"
#include "harness/cli/cli11.h"
#include "harness/cli/options.h"
#include "harness/launch/job.h"

namespace gradparity::cli {

struct Invocation {
  const Engine* engine = nullptr;
  Strings arguments;            // all but the program's name
  Strings user_command;         // those after "--", in `check`, `watch`, `record` and `bisect --vary`
  std::function<int()> action;  // the chosen command: returns the exit code, or throws InputError or Unavailable
  bool git_bisect = false;
};

void add_check(CLI::App& app, Invocation& invocation);
void add_watch(CLI::App& app, Invocation& invocation);
void add_record(CLI::App& app, Invocation& invocation);
void add_run(CLI::App& app, Invocation& invocation);
void add_diff(CLI::App& app, Invocation& invocation);
void add_bisect(CLI::App& app, Invocation& invocation);
void add_report(CLI::App& app, Invocation& invocation);
void add_inspect(CLI::App& app, Invocation& invocation);
void add_sketch(CLI::App& app, Invocation& invocation);
void add_explain(CLI::App& app, Invocation& invocation);
void add_selftest(CLI::App& app, Invocation& invocation);
void add_faults(CLI::App& app, Invocation& invocation);

// The action must own the values that the flags fill, as by holding a shared_ptr to them.
void on_command(CLI::App& command, Invocation& invocation, std::function<int()> action);

// An option that takes several values, and may be repeated. CLI11 reads one value each time, since it would swallow
// positional arguments; `spread_values` does the rest.
CLI::Option* add_repeated(CLI::App& command, const std::string& flag, Strings& values, const std::string& help);

// The arguments, with `--ignore A B` written as `--ignore A --ignore B` for every such option. Where the command would
// then lack positional arguments, the last of those further words are left to be them.
Strings spread_values(const CLI::App& app, Strings arguments);

// An option that names a file or folder. An empty name, as from an unset shell variable, is refused.
CLI::Option* add_path(CLI::App& command, const std::string& flag, std::string& path, const std::string& help);

CLI::Option* add_seconds(CLI::App& command, const std::string& flag, double& seconds, const std::string& help);
CLI::Option* add_count(CLI::App& command, const std::string& flag, std::function<void(Index)> take,
                       const std::string& help);

void add_offset(CLI::App& command, Index& offset);

// --verbose, --json, --junit, --markdown and --html. The action makes report::Targets before its work, and publishes
// after.
void add_output_flags(CLI::App& command, report::Outputs& outputs);

// --git-bisect. `main` maps the exit code.
void add_git_bisect_flag(CLI::App& command, Invocation& invocation);

// --layout, --precision, --fault and --seed.
void add_scenario_flags(CLI::App& command, ScenarioOptions& scenario);

// --backend, --device, --timeout and --ordered-sums.
void add_launch_flags(CLI::App& command, LaunchOptions& launch);

// For `Report::command`: this command line without the flags that say where the report goes.
std::string repeatable_command(const Invocation& invocation);

// The engine that is linked in. If there is none, this process becomes the `gradparity-engine` beside it, with the
// same arguments. Throws Unavailable, with what is missing and how to get it, where that cannot run.
const Engine& engine_of(const Invocation& invocation);

// What `check`, `watch` and `record` share.
struct JobOptions {
  std::optional<Index> steps;
  Index start = 0;
  std::string out;
  bool sketch = false, one_gpu = false;
  double timeout = 1800;
  Strings roles;  // each AXIS=ROLE

  // Throws InputError if the user gave no command.
  launch::Job job(const Invocation& invocation) const;
};

// All but --out.
void add_job_flags(CLI::App& command, JobOptions& options);
void add_role_flag(CLI::App& command, JobOptions& options);

// Of --out, by a command that judges what it runs.
launch::Sharing sharing_for(const Strings& user_command);

// What a report calls the user's command.
std::string name_of_job(const Invocation& invocation);

// What the commands that judge captures share.
struct JudgingOptions {
  Strings bounds, ignored;
  report::Outputs outputs;

  // Throws InputError for a bound that is no number.
  std::vector<diagnose::Override> overrides() const;
};

// --bound, --ignore, --git-bisect and the reports.
void add_judging_flags(CLI::App& command, JudgingOptions& options, Invocation& invocation);

// The job of a command that judges it, and keeps these `captures` in --out. Throws InputError for whatever would
// otherwise be refused only once the job has run: a mistake in a bound, or a report in the place of an input or a
// capture.
launch::Job job_to_judge(const JobOptions& job, const JudgingOptions& judging, const Invocation& invocation,
                         const report::Targets& targets, const Strings& captures);

// The run that a capture holds, with its judgement.
report::Run run_of(const capture::Capture& capture, diagnose::Judgement judgement);

// Without a name, it has its capture's.
report::Report report_of(report::Run run, const Invocation& invocation, const std::string& name);

// Writes the reports of one run, and returns the exit code.
int publish_run(report::Run run, const JudgingOptions& options, const Invocation& invocation,
                const std::string& name = "");

// `bisect --vary`: runs a user's recording command under different settings, and judges each capture.
struct VaryOptions {
  Strings settings;  // NAME=A,B,...
  std::string good;  // in place of those: a command from which `command` differs
  Strings command;
  std::string reference, truth;   // captures; without a reference, the baseline's is
  std::string keep;               // a folder that keeps the captures
  std::optional<double> timeout;  // of one run, in seconds
};

// Returns the exit code.
int bisect_command(const VaryOptions& vary, const BisectOptions& options);

}  // namespace gradparity::cli
