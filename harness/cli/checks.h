// The ways in which `check` holds a job against something else. Each records its runs, and calls the judge once.
#pragma once

#include "harness/cli/commands.h"

namespace gradparity::cli {

inline const std::string kOther = "other";  // the part of --reference or --resume, beside the job's

struct CheckOptions : JobOptions, JudgingOptions {
  std::string reference, baseline, resume, map;
  bool no_reference = false;
  Strings own;

  Strings other_command() const { return {"sh", "-c", resume.empty() ? reference : resume}; }
  std::string other_part() const { return launch::is_share_of_a_job(other_command()) ? kOther : ""; }
};

inline const std::string kFiner = "finer-";
inline const Strings kCaptures{"candidate", "reference", kFiner + "candidate", kFiner + "reference"};

// The runs of one check. They reach --out only at the end, so that each finds the same files there.
class Runs {
 public:
  Runs(Path out, launch::Runner& runner);

  launch::Runner& runner() { return runner_; }
  Path kept_as(const std::string& name) const { return out_ / name; }

  // In the place of an earlier one with the same name of its capture. Shows the end of the output of one that fails.
  launch::RecordedRun record(const launch::Job& job);
  const launch::RecordedRun* find(const std::string& name) const;

  // Keeps the runs however `judge` ends, and adds how the user's files were protected.
  report::Run conclude(const std::function<report::Run()>& judge);

 private:
  void keep() const;

  Path out_;
  launch::Runner& runner_;
  std::map<std::string, launch::RecordedRun> runs_;
};

std::string describe_choices(const capture::Capture& capture);

// Against one process, against --reference, or by itself.
report::Run check_with_reference(Runs& runs, launch::Job job, const CheckOptions& options);

}  // namespace gradparity::cli
