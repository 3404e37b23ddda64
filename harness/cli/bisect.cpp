#include "harness/cli/engine.h"

namespace gradparity::cli {

void add_bisect(CLI::App& app, Invocation& invocation) {
  CLI::App& command = *app.add_subcommand("bisect", "Find what a failure needs, and the smallest case that shows it");
  const auto options = std::make_shared<BisectOptions>();
  add_path(command, "SCENARIO", options->scenario.path, "A failing scenario, or its JSON report")->required();
  add_path(command, "--out", options->out, "Write the smallest failing case here");
  add_seconds(command, "--budget", options->budget, "Stop then, and keep the best case so far");
  add_scenario_flags(command, options->scenario);
  add_launch_flags(command, options->launch);
  add_output_flags(command, options->outputs);
  on_command(command, invocation, [options, &invocation] {
    options->command = repeatable_command(invocation);
    return engine_of(invocation).bisect(*options);
  });
}

}  // namespace gradparity::cli
