// What `check` and `record` share.
#pragma once

#include "harness/cli/commands.h"
#include "harness/cli/launch/job.h"

namespace gradparity::cli::launch {

struct JobOptions {
  std::optional<Index> steps;
  Index start = 0;
  std::string out;
  bool sketch = false;
  double timeout = 1800;
  Strings roles;  // each AXIS=ROLE

  // The user's command, to be recorded into `capture`. Throws InputError if there is none.
  Job job(const Invocation& invocation, const Path& capture) const;
};

// All but --out.
void add_job_flags(CLI::App& command, JobOptions& options);

// Prints the end of a job's output, on standard error.
void show_output(const Job& job, const Outcome& outcome);

}  // namespace gradparity::cli::launch
