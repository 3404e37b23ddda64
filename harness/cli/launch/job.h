// Runs a user's command with the recorder inside it. python/gradparity/launching/job.py is the other side.
#pragma once

#include "harness/core/files.h"
#include "harness/core/json.h"
#include "harness/core/text.h"

namespace gradparity::cli::launch {

struct Job {
  std::string name;  // "the job", "the reference"
  Strings command;
  Json settings;  // fields of Python's Job
  double timeout = 0;
  Path log;  // for the end of its output; may be empty
};

struct Outcome {
  std::string problem;  // why there is no whole capture; it may go into a report
  std::string output;   // the end of it, which may not
  bool again = false;   // a reference asks to be run in turn
  bool interrupted = false;
  Strings doubts, notes;
};

// A scratch folder inside `parent`, and the jobs that share it. From here on, Ctrl-C ends a job and not this process.
class Launcher {
 public:
  explicit Launcher(const Path& parent);
  Launcher(const Launcher&) = delete;
  Launcher& operator=(const Launcher&) = delete;
  ~Launcher();

  // When it returns, no process of the job is left, and the files that it changed are as they were.
  Outcome run(const Job& job) const;

 private:
  Path startup_, work_;
};

// Whether a launcher that was killed left files of the user's in its scratch folder inside `parent`; if so, where.
std::optional<Path> abandoned_files(const Path& parent);

// A line of progress, on standard error.
void say(const std::string& text);

}  // namespace gradparity::cli::launch
