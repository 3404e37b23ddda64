#include "harness/cli/engine.h"

namespace gradparity::cli {

void add_faults(CLI::App& app, Invocation& invocation) {
  CLI::App& command = *app.add_subcommand("faults", "List the faults that the engine can inject");
  const auto json = std::make_shared<bool>(false);
  command.add_flag("--json", *json, "Print the list as JSON");
  on_command(command, invocation, [json, &invocation] { return engine_of(invocation).faults(*json); });
}

}  // namespace gradparity::cli
