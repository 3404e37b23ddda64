#include "harness/run/engine.h"

#include "harness/cli/main.h"
#include "harness/run/commands.h"
#include "harness/run/machine.h"

namespace gradparity::run {
namespace {

// Under a launcher only the first process speaks. What ends another one reaches it through finish_job.
template <class Options>
std::function<int(const Options&)> quiet_unless_first(int (*command)(const Options&), std::string& why) {
  return [command, &why](const Options& options) -> int {
    if (comm::launched_process().value_or(0) == 0) return command(options);
    if (options.launch.backend == "threads") return kParity;  // the first process has all the ranks
    try {
      return command(options);
    } catch (const InputError& error) {
      why = error.what();
      return kBadInput;
    } catch (const std::exception& error) {
      why = without_trace(error.what());
      return kNoVerdict;
    }
  };
}

Strings versions() {
  Strings lines{"LibTorch " + torch_version()};
  for (const std::string& backend : comm::describe_backends()) lines.push_back("back end " + backend);
  return lines;
}

}  // namespace

int main(int argc, char** argv) {
  std::string why;
  const cli::Engine engine{.run = quiet_unless_first(run_command, why),
                           .bisect = quiet_unless_first(bisect_command, why),
                           .selftest = quiet_unless_first(selftest_command, why),
                           .faults = faults_command,
                           .versions = versions};
  const int code = cli::main(argc, argv, &engine);
  return comm::finish_job(code, why);
}

}  // namespace gradparity::run
