// What `check` and `record` share.
#pragma once

#include "harness/cli/commands.h"
#include "harness/launch/job.h"

namespace gradparity::cli {

struct JobOptions {
  std::optional<Index> steps;
  Index start = 0;
  std::string out;
  bool sketch = false;
  double timeout = 1800;
  Strings roles;  // each AXIS=ROLE

  // Throws InputError if the user gave no command.
  launch::Job job(const Invocation& invocation) const;
};

// All but --out.
void add_job_flags(CLI::App& command, JobOptions& options);

}  // namespace gradparity::cli
