#include "harness/cli/engine.h"

#include <sstream>
#include <unistd.h>

#include "harness/core/files.h"
#include "harness/isolation/posix.h"
#include "harness/launch/child.h"

namespace gradparity::cli {
namespace {

// After exec, a missing library would end us with the loader's code 127. Asking the loader first, as ldd does, takes
// milliseconds, since nothing of the engine runs.
std::string load_problems(const Path& program) {
  const launch::Ending ending = launch::run_child({{program.string(), "--help"}, {{"LD_TRACE_LOADED_OBJECTS", "1"}}});
  std::set<std::string> problems;
  std::istringstream lines(ending.output);
  for (std::string line; std::getline(lines, line);) {
    if (line.find("not found") != std::string::npos || line.find("error while loading") != std::string::npos) {
      problems.insert(line.substr(line.find_first_not_of(" \t")));
    }
  }
  return problems.empty() ? ending.problem : fmt::format("{}", fmt::join(problems, "; "));
}

bool may_need_mpi(const Strings& arguments) {
  for (char** variable = environ; *variable != nullptr; ++variable) {
    if (matches_any({"OMPI_COMM_WORLD_*", "PMI_*", "PMIX_RANK=*", "MV2_COMM_WORLD_*", "SLURM_*"}, *variable))
      return true;
  }
  return std::ranges::any_of(arguments, [](const std::string& word) { return word.starts_with("--backend"); });
}

}  // namespace

const Engine& engine_of(const Invocation& invocation) {
  if (invocation.engine != nullptr) return *invocation.engine;
  constexpr const char* kRemedy =
      "To get the engine, run scripts/gradparity in a checkout of gradparity's source: it installs LibTorch and MPI "
      "and builds it. check, record, diff, inspect, explain, report and bisect --vary work without it";
  std::error_code error;
  const Path program = std::filesystem::read_symlink("/proc/self/exe", error).parent_path() / "gradparity-engine";
  if (!std::filesystem::exists(program, error)) {
    throw Unavailable("the sharding engine is not installed: there is no {}. {}", program.string(), kRemedy);
  }
  // MPI's libraries bring UCX, which hooks the memory calls as it loads, and waits after each. That takes longer than a
  // small run does, and serves only a network.
  if (!may_need_mpi(invocation.arguments)) setenv("UCX_MEM_EVENTS", "no", 0);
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

}  // namespace gradparity::cli
