#include "harness/cli/engine.h"

namespace gradparity::cli {

void add_selftest(CLI::App& app, Invocation& invocation) {
  CLI::App& command = *app.add_subcommand("selftest", "Check that every fault is named and no correct run is flagged");
  const auto options = std::make_shared<SelftestOptions>();
  const auto take_random = [options](Index count) {
    if (count == 0) throw InputError("--random: 0 scenarios would check nothing; give at least 1");
    options->random = count;
  };
  CLI::Option* fault = add_repeated(command, "--fault", options->faults, "Only this fault; may be repeated");
  fault->type_name("NAME");
  add_count(command, "--random", take_random, "Run this many generated correct scenarios instead")->excludes(fault);
  add_count(command, "--seed", [options](Index seed) { options->seed = seed; }, "Seed of the scenarios (default 0)");
  command.add_flag("--sketch", options->evidence.sketch, "Judge sketches in place of whole tensors");
  command.add_flag("--no-reference", options->evidence.no_reference, "Judge each sharded run alone, as inspect does");
  command.add_flag("--recorder-grade", options->evidence.recorder_grade,
                   "Judge only what the recorder can know of a run");
  add_launch_flags(command, options->launch);
  on_command(command, invocation, [options, &invocation] { return engine_of(invocation).selftest(*options); });
}

}  // namespace gradparity::cli
