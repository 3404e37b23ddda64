#include "harness/cli/engine.h"

namespace gradparity::cli {

void add_run(CLI::App& app, Invocation& invocation) {
  CLI::App& command = *app.add_subcommand("run", "Run a scenario under each layout and precision, and judge it");
  const auto options = std::make_shared<RunOptions>();
  add_path(command, "SCENARIO", options->scenario.path,
           "A scenario, a JSON report to repeat, or a Hugging Face model: its config.json, folder or hub id")
      ->required();
  add_scenario_flags(command, options->scenario);
  add_launch_flags(command, options->launch);
  add_path(command, "--capture", options->capture, "Keep the captures in this folder")->type_name("DIR");
  CLI::Option* sketch = command.add_flag("--sketch", options->evidence.sketch,
                                         "Keep and judge sketches in place of whole tensors (default for large runs)");
  command.add_flag("--no-sketch", options->evidence.whole, "Keep whole tensors, or refuse the run")->excludes(sketch);
  command.add_flag("--expect", options->expect, "Exit 0 only if the outcome is the one in the scenario's `expect`");
  add_git_bisect_flag(command, invocation);
  add_output_flags(command, options->outputs);
  on_command(command, invocation, [options, &invocation] {
    options->git_bisect = invocation.git_bisect;
    options->command = repeatable_command(invocation);
    return engine_of(invocation).run(*options);
  });
}

}  // namespace gradparity::cli
