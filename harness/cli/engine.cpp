#include <unistd.h>

#include "harness/cli/commands.h"
#include "harness/core/files.h"
#include "harness/core/launcher.h"
#include "harness/isolation/posix.h"
#include "harness/launch/child.h"

namespace gradparity::cli {
namespace {

// After exec, a missing library would end us with the loader's code 127. Asking the loader first, as ldd does, takes
// milliseconds, since nothing of the engine runs.
std::string load_problems(const Path& program) {
  const launch::Ending ending = launch::run_child({{program.string(), "--help"}, {{"LD_TRACE_LOADED_OBJECTS", "1"}}});
  std::set<std::string> problems;
  for (const std::string& line : split(ending.output, '\n')) {
    if (line.find("not found") != std::string::npos || line.find("error while loading") != std::string::npos) {
      problems.insert(line.substr(line.find_first_not_of(" \t")));
    }
  }
  return problems.empty() ? ending.problem : fmt::format("{}", fmt::join(problems, "; "));
}

}  // namespace

const Engine& engine_of(const Invocation& invocation) {
  if (invocation.engine != nullptr) return *invocation.engine;
  constexpr const char* kRemedy =
      "To get the engine, run scripts/gradparity in a checkout of gradparity's source: it installs LibTorch and MPI "
      "and builds it. check, record, diff, inspect, explain, report and bisect --vary work without it";
  std::error_code error;
  const Path program = Path(isolation::own_program()).parent_path() / "gradparity-engine";
  if (!std::filesystem::exists(program, error)) {
    throw Unavailable("the sharding engine is not installed: there is no {}. {}", program.string(), kRemedy);
  }
  // MPI's libraries bring UCX, which hooks the memory calls as it loads, and waits after each. That takes longer than a
  // small run does, and serves only a network.
  const auto chooses_backend = [](const std::string& word) { return word.starts_with("--backend"); };
  if (!find_launcher() && std::ranges::none_of(invocation.arguments, chooses_backend))
    setenv("UCX_MEM_EVENTS", "no", 0);
  std::string problem;
  try {
    problem = load_problems(program);
  } catch (const InputError& failure) {
    problem = failure.what();
  }
  if (problem.empty()) {
    Strings arguments = invocation.arguments;
    arguments.insert(arguments.begin(), program.string());
    execv(program.c_str(), isolation::pointers_to(arguments).data());
    problem = std::generic_category().message(errno);
  }
  throw Unavailable(
      "the sharding engine {} cannot start: {}. Put its libraries on LD_LIBRARY_PATH, or build it anew. {}",
      program.string(), problem, kRemedy);
}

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

void add_faults(CLI::App& app, Invocation& invocation) {
  CLI::App& command = *app.add_subcommand("faults", "List the faults that the engine can inject");
  const auto json = std::make_shared<bool>(false);
  command.add_flag("--json", *json, "Print the list as JSON");
  on_command(command, invocation, [json, &invocation] { return engine_of(invocation).faults(*json); });
}

}  // namespace gradparity::cli
