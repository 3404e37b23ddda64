#include "harness/run/engine.h"

#include "harness/cli/options.h"
#include "harness/comm/watchdog.h"
#include "harness/core/launcher.h"
#include "harness/run/commands.h"
#include "harness/run/machine.h"

namespace gradparity::run {
namespace {

// On threads the first process has all the ranks, and MPI serves only to give the others its exit code. They join it
// now, while a failure to do so can still be told from a verdict.
void join_job(const cli::LaunchOptions& launch, bool git_bisect) {
  const auto on_fatal = [git_bisect](const comm::Failure& failure) {
    const int code = comm::report_fatal({}, failure);
    return git_bisect ? cli::for_git_bisect(code) : code;
  };
  try {
    comm::World::open({comm::Backend::mpi, std::chrono::duration<double>(launch.timeout), on_fatal});
  } catch (const LauncherMismatch&) {
    if (launcher_rank() != 0) throw;  // it would exit 0 with nothing run
  }
}

bool for_git(const auto& options) {
  if constexpr (requires { options.git_bisect; }) return options.git_bisect;
  return false;
}

// Under a launcher only the first process speaks. What ends another one reaches it through finish_job.
template <class Options>
std::function<int(const Options&)> quiet_unless_first(int (*command)(const Options&), std::string& why) {
  return [command, &why](const Options& options) -> int {
    const bool on_threads = launcher_rank() && options.launch.backend == "threads";
    if (launcher_rank().value_or(0) == 0) {
      if (on_threads) join_job(options.launch, for_git(options));
      return command(options);
    }
    try {
      if (!on_threads) return command(options);
      join_job(options.launch, for_git(options));
      return kParity;
    } catch (const LauncherMismatch& error) {
      std::fprintf(stderr, "gradparity: %s\n", error.what());
      return kBadInput;
    } catch (const InputError& error) {
      why = error.what();
      return kBadInput;
    } catch (const std::exception& error) {
      why = without_trace(error.what());
      return kNoVerdict;
    }
  };
}

// One process could try `single` alone, and would pass without having sharded anything.
int selftest_if_sharded(const cli::SelftestOptions& options) {
  const auto launcher = find_launcher();
  const std::string& backend = options.launch.backend;
  if (backend != "threads" && (launcher ? launcher->processes == 1 : !backend.empty())) {
    throw InputError("selftest: 1 process can run no sharded layout; use mpirun -n 4, or --backend threads");
  }
  return selftest_command(options);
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
                           .selftest = quiet_unless_first(selftest_if_sharded, why),
                           .faults = faults_command,
                           .versions = versions};
  const int code = cli::main(argc, argv, &engine);
  return comm::finish_job(code, why);
}

}  // namespace gradparity::run
