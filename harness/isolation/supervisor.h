// The process that stands between the launcher and a job. It serves the job's view, and outlives every process of the
// job.
#pragma once

#include <chrono>

#include "harness/core/text.h"
#include "harness/isolation/view.h"

namespace gradparity::isolation {

// How long a job's processes have between SIGTERM and SIGKILL.
inline constexpr std::chrono::seconds kGrace{5};

// Sends the signal to all descendants of this process, parents first. Orphans are among them if it is a subreaper.
void signal_descendants(int signal);

// Whether the program was started as a supervisor; protection.h gives the arguments.
bool is_supervisor(const Strings& arguments);

// Runs the job until its first process ends, a signal comes, or the launcher is gone. Then it ends all the job's
// processes, throws the view away, and ends as the first process did.
int supervise(const Strings& arguments);

// Adds the job's new files to the real caches, and replaces none. Call it only after a job that was not cut short,
// whose files are whole. What cannot be added is left out.
void keep_new_cache_files(const View& view);

}  // namespace gradparity::isolation
