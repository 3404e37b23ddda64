// Runs a user's command with the recorder inside it. python/gradparity/launching/job.py is the other side.
#pragma once

#include "harness/core/json.h"
#include "harness/launch/runner.h"

namespace gradparity::launch {

struct Job {
  std::string name;  // "the job", "the reference"
  Strings command;
  Json settings;  // fields of Python's Job
  double timeout = 0;
};

struct Outcome {
  Path capture;         // in the work folder, where a reference can read it
  std::string problem;  // why there is no whole capture; it may go into a report
  std::string log;      // the end of the job's output, which may not
  std::string output;   // the last lines of that which are worth showing
  std::string protection;
  bool again = false;  // a reference asks to be run in turn
  Strings doubts, notes;
};

Outcome record_job(Runner& runner, const Job& job);

// Prints the end of a job's output, on standard error.
void show_output(const Job& job, const Outcome& outcome);

}  // namespace gradparity::launch
