#include "harness/core/launcher.h"

#include <charconv>
#include <cstdlib>
#include <cstring>

namespace gradparity::inline core {
namespace {

// Reads the variable, and adds it to the evidence.
std::optional<int> number_in(const char* name, std::string& evidence) {
  const char* text = std::getenv(name);
  int number = 0;
  if (text == nullptr || std::from_chars(text, text + std::strlen(text), number).ec != std::errc{}) return std::nullopt;
  evidence += fmt::format("{}{}={}", evidence.empty() ? "" : ", ", name, number);
  return number;
}

Launcher described_by(const char* size, const char* index) {
  Launcher launcher;
  launcher.processes = number_in(size, launcher.evidence);
  launcher.index = number_in(index, launcher.evidence);
  return launcher;
}

}  // namespace

std::optional<Launcher> find_launcher() {
  // The innermost first: under Slurm, mpirun's processes inherit the variables of the step that started its daemons.
  for (const auto& [size, index] :
       {std::pair("OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK"), std::pair("PMI_SIZE", "PMI_RANK"),
        std::pair("MV2_COMM_WORLD_SIZE", "MV2_COMM_WORLD_RANK")}) {
    if (Launcher launcher = described_by(size, index); launcher.processes || launcher.index) return launcher;
  }
  // Not SLURM_NTASKS, which a batch script has too, though it is one process.
  Launcher step = described_by("SLURM_STEP_NUM_TASKS", "SLURM_PROCID");
  step.from_slurm = true;
  // PMIx tells no size, but Slurm does if it is the one that speaks it.
  Launcher pmix;
  pmix.index = number_in("PMIX_RANK", pmix.evidence);
  if (pmix.index) return step.index == pmix.index ? step : pmix;
  return step.processes > 1 || step.index > 0 ? std::optional(step) : std::nullopt;
}

std::optional<int> launcher_rank() {
  const auto launcher = find_launcher();
  return launcher && (!launcher->from_slurm || std::getenv("PMIX_RANK") != nullptr) ? launcher->index : std::nullopt;
}

void check_launcher(int process, int processes) {
  const auto launcher = find_launcher();
  // Slurm's variables may be left from an outer step, so they are not held against a job that MPI has connected.
  if (!launcher || (launcher->from_slurm && processes > 1)) return;
  if (launcher->processes.value_or(processes) == processes && launcher->index.value_or(process) == process) return;
  throw LauncherMismatch(
      "the launcher says {}, but to MPI this is process {} of {}, so they disagree on the job; start it with the "
      "mpirun of the MPI that `gradparity --version` names, or with srun --mpi=pmix, or as one process without a "
      "launcher",
      launcher->evidence, process, processes);
}

}  // namespace gradparity::inline core
