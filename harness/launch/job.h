// Runs a user's command with the recorder inside it. python/gradparity/launching/job.py is the other side.
#pragma once

#include "harness/core/text.h"
#include "harness/diagnose/judgement.h"
#include "harness/launch/runner.h"

namespace gradparity::launch {

// What the recorder is to do, as the fields of Python's Job.
struct Recording {
  Index start = 0;
  std::optional<Index> steps;  // none: until the weights have moved
  bool sketch = false;
  bool every_module = false;                 // and not the blocks alone
  std::map<std::string, std::string> roles;  // by the name of the axis
  bool saves_pins = false;                   // a reference will follow

  // Of a reference.
  std::optional<Path> candidate;  // the capture that it is for
  bool one_process = false;       // the command is the candidate's own
  bool in_turn = false;           // it takes the ranks' microbatches one by one, and not together
};

struct Job {
  std::string name;          // "the job", "the reference"
  std::string capture_name;  // of its folder
  Strings command;
  Recording recording;
  double timeout = 0;
};

struct RecordedRun {
  Path capture;                                // in the work folder, where a reference can read it
  std::optional<diagnose::NoVerdict> problem;  // why the capture holds only that; it may go into a report
  std::string log;                             // the end of the job's output, which may not
  std::string output;                          // the last lines of that which are worth showing
  std::string protection;
  bool again = false;  // a reference asks to be run in turn
};

RecordedRun record_job(Runner& runner, const Job& job);

// Prints the end of a job's output, on standard error.
void show_output(const Job& job, const RecordedRun& outcome);

// Changes what mpirun, deepspeed or accelerate is asked for. torchrun is told from within, wherever it is called.
Strings as_one_process(Strings command);

}  // namespace gradparity::launch
