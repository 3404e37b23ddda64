// Runs a user's command with the recorder inside it. python/gradparity/launching/job.py is the other side.
#pragma once

#include "harness/core/json.h"
#include "harness/core/text.h"
#include "harness/diagnose/judgement.h"
#include "harness/launch/runner.h"

namespace gradparity::launch {

// What the recorder is to do, as the fields of Python's Job.
struct Recording {
  Index start = 0;
  std::optional<Index> steps;  // none: until the weights have moved
  bool sketch = false;
  bool every_module = false;                 // outputs are recorded of all, not only the blocks
  bool shows_draws = false;                  // kernels that draw random numbers of their own give way to others
  std::map<std::string, std::string> roles;  // by the name of the axis
  bool one_gpu = false;                      // all ranks share the first GPU
  bool saves_pins = false;                   // a reference will follow
  Json layout;                               // the axes and the shards' places, where a reference has inferred them
  bool other_command = false;                // it may be compared with a run of another command
  Strings own;                               // the pins that are left out
  Json names;                                // as `read_name_map` gives them
  bool keeps_pins = false;                   // in its capture, which is to be a baseline
  std::optional<Path> baseline;              // that it replays
  std::optional<std::string> resumes;        // the run whose checkpoint it loads; empty if it is to save one

  // Of a reference.
  std::optional<Path> candidate;  // the capture that it is for
  bool one_process = false;       // the command is the candidate's own
  std::string device;             // the GPU of the job's first rank, if it had one
  std::optional<double> factor;   // of the job's gradients over the sums of their contributions
  Json plan;                      // what an earlier attempt has learnt that it must do
};

struct Job {
  std::string name;          // "the job", "the reference"
  std::string capture_name;  // of its folder
  Strings command;
  Recording recording;
  double timeout = 0;
  bool is_quiet = false;  // it says nothing of its progress
  std::map<std::string, std::string> environment;
  std::vector<Path> own_folders;  // these two as a Command has them
  std::string part;
};

struct RecordedRun {
  Path capture;                                // in the work folder, where a reference can read it
  std::optional<diagnose::NoVerdict> problem;  // why the capture holds only that; it may go into a report
  std::string log;                             // the end of the job's output, which no report may hold
  std::string output;                          // the last lines of that which are worth showing
  std::string protection;
  std::string device;                 // the GPU of its first rank, as CUDA_VISIBLE_DEVICES names it
  bool has_unexplained_axis = false;  // no wrapper, mesh or flag tells what it splits
  Json layout;                        // that a reference has inferred for the job, in place of running
  Json next_plan;                     // with which a reference that has not finished asks to be run again
};

// Starts the command again for as long as its recorder asks for that. Throws InputError if that finds a file of the
// user's to be damaged.
RecordedRun record_job(Runner& runner, Job job);

// The PYTHONPATH by which a command's Python processes start the recorder.
std::string python_path();

// The job as it replays the capture in that folder. Throws InputError if that is damaged.
Job replaying(Job job, const Path& baseline);

// The file that --map names. Throws InputError.
Json read_name_map(const Path& file);

// Prints the end of a job's output, on standard error.
void show_output(const Job& job, const RecordedRun& outcome);

// Changes what srun, mpirun, deepspeed or accelerate is asked for. torchrun, and a script that starts its own ranks,
// are told from within.
Strings as_one_process(Strings command, bool has_gpu);

}  // namespace gradparity::launch
