#include <algorithm>
#include <fmt/ranges.h>

#include "harness/cli/commands.h"
#include "harness/core/mesh.h"

namespace gradparity::cli {

launch::Job JobOptions::job(const Invocation& invocation) const {
  if (invocation.user_command.empty()) {
    throw InputError("{0} needs your command after --, as in `gradparity {0} -- torchrun --nproc-per-node 2 train.py`",
                     invocation.arguments.at(0));
  }
  launch::Recording recording{.start = start, .steps = steps, .sketch = sketch};
  for (const std::string& given : roles) {
    const std::size_t equals = given.rfind('=');
    const std::string role = equals == std::string::npos ? "" : given.substr(equals + 1);
    if (equals == 0 || (role != "expert" && !value_named<Role>(role))) {
      throw InputError("--role {}: give an axis and one of {} or expert, as in --role dp=context", given,
                       fmt::join(names_of(Role{}), ", "));
    }
    recording.roles[given.substr(0, equals)] = role;
  }
  return {"the job", "candidate", invocation.user_command, std::move(recording), timeout};
}

void add_job_flags(CLI::App& command, JobOptions& options) {
  const auto take_steps = [&options](Index count) {
    if (count == 0) throw InputError("--steps 0: give at least 1");
    options.steps = count;
  };
  add_count(command, "--steps", take_steps, "Record so many steps (default: two, or until the weights have moved)");
  add_count(command, "--start", [&options](Index step) { options.start = step; }, "Let so many steps pass first");
  command.add_flag("--sketch", options.sketch, "Keep sketches, as is done anyway past 1 GiB");
  add_repeated(command, "--role", options.roles, "What an axis of the job splits, where nothing shows it")
      ->type_name("AXIS=ROLE");
  add_seconds(command, "--timeout", options.timeout, "How long one run of the job may take");
}

}  // namespace gradparity::cli
