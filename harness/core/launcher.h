// What the program that started this process says about the job.
#pragma once

#include <optional>
#include <string>

#include "harness/core/error.h"

namespace gradparity::inline core {

struct Launcher {
  std::optional<int> processes, index;  // as far as it tells
  std::string evidence;                 // its variables, as in "PMI_SIZE=4, PMI_RANK=1"
  bool from_slurm = false;
};

// Reads the environment alone. A Slurm step of one task is no launcher.
std::optional<Launcher> find_launcher();

// This process's place in an MPI job, known without starting MPI. A task of srun that speaks no PMI has none.
std::optional<int> launcher_rank();

// MPI did not connect the processes that the launcher started. None can speak for the others, so each gets this.
class LauncherMismatch : public InputError {
 public:
  using InputError::InputError;
};

// Throws LauncherMismatch unless the launcher, if there is one, agrees with MPI on the job and this process's place.
void check_launcher(int process, int processes);

}  // namespace gradparity::inline core
