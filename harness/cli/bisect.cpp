#include "harness/cli/commands.h"

namespace gradparity::cli {
namespace {

constexpr double kBudgetForCommands = 3600;

void refuse_flags(const CLI::App& command, const Strings& flags, std::string_view problem) {
  for (const std::string& flag : flags) {
    if (command.count(flag) > 0) throw InputError("{} {}; see gradparity bisect --help", flag, problem);
  }
}

}  // namespace

void add_bisect(CLI::App& app, Invocation& invocation) {
  CLI::App& command = *app.add_subcommand("bisect", "Find what a failure needs, and the smallest case that shows it");
  command.usage(
      "gradparity bisect SCENARIO [OPTIONS]\n"
      "gradparity bisect --vary NAME=A,B ... [OPTIONS] -- COMMAND ARGS\n"
      "gradparity bisect --good 'COMMAND' [OPTIONS] -- BAD COMMAND");
  const auto options = std::make_shared<BisectOptions>();
  const auto vary = std::make_shared<VaryOptions>();
  add_path(command, "SCENARIO", options->scenario.path, "A failing scenario, or its JSON report");
  add_path(command, "--out", options->out, "Write the smallest failing case here");
  add_seconds(command, "--budget", options->budget, "Stop then, keeping the best case; an hour with --vary");
  add_scenario_flags(command, options->scenario);
  add_launch_flags(command, options->launch);
  const std::string group = "YOUR OWN JOB (--timeout limits each run)";
  add_repeated(command, "--vary", vary->settings, "Values for {NAME} in the command, the baseline's first")
      ->type_name("NAME=A,B")
      ->group(group);
  command.add_option("--good", vary->good, "A command that is right, unlike the one after --")
      ->type_name("COMMAND")
      ->excludes("--vary")
      ->group(group);
  for (CLI::Option* folder : {add_path(command, "--reference", vary->reference, "Judge against this, not the baseline"),
                              add_path(command, "--truth", vary->truth, "The reference in fp64, to measure bounds"),
                              add_path(command, "--capture", vary->keep, "Keep every run's capture in this folder")}) {
    folder->type_name("DIR")->group(group);
  }
  add_output_flags(command, options->outputs);

  on_command(command, invocation, [options, vary, &command, &invocation] {
    options->command = repeatable_command(invocation);
    if (vary->settings.empty() && command.count("--good") == 0) {
      refuse_flags(command, {"--reference", "--truth", "--capture"}, "needs --vary");
      if (options->scenario.path.empty() || !invocation.user_command.empty()) {
        throw InputError("give either a SCENARIO, or a command after -- with --vary NAME=A,B or --good COMMAND");
      }
      return engine_of(invocation).bisect(*options);
    }
    if (!options->scenario.path.empty()) {
      throw InputError("unexpected argument \"{}\"; with --vary, the command goes after --", options->scenario.path);
    }
    refuse_flags(command, {"--layout", "--precision", "--fault", "--seed", "--backend", "--device", "--ordered-sums"},
                 "is for scenarios, not for --vary");
    if (command.count("--budget") == 0) options->budget = kBudgetForCommands;
    if (command.count("--timeout") > 0) vary->timeout = options->launch.timeout;
    vary->command = invocation.user_command;
    return bisect_command(*vary, *options);
  });
}

}  // namespace gradparity::cli
