// Running cases again and again: each at most once, within a budget, and with a log.
#pragma once

#include <chrono>
#include <functional>
#include <map>
#include <optional>
#include <string>

#include "harness/report/outputs.h"
#include "harness/report/report.h"

namespace gradparity::bisect {

// The black box. It runs one case, and returns a report with one run. It throws InputError for an invalid case,
// and Unavailable for one that broke down.
using Runner = std::function<report::Report(const Json&)>;

struct Control {
  double budget = 300;                               // seconds
  std::function<bool()> interrupted;                 // whether the user asked to stop
  std::function<void(const std::string&)> progress;  // takes a line for each rerun
  std::chrono::steady_clock::time_point start = std::chrono::steady_clock::now();

  bool is_interrupted() const { return interrupted && interrupted(); }
  std::optional<std::string> reason_to_stop() const;
};

// Prints a line of progress on standard error.
void print_progress(const std::string& line);

// Unwinds a search that has run out of time or was interrupted. Its message says which.
struct Stopped : std::runtime_error {
  using std::runtime_error::runtime_error;
};

struct Outcome {
  enum class Kind : std::uint8_t { fail, pass, refused, unknown, invalid };
  Kind kind = Kind::unknown;
  std::string name;  // the root cause, or else the kind's

  static Outcome of(const report::Report& report);
  bool failed() const { return kind == Kind::fail; }
};

class Reruns {
 public:
  Reruns(Runner runner, Control control) : runner_(std::move(runner)), control_(std::move(control)) {}

  // Runs the case and logs it as `change`, even if it ran before or time is up. Lets an InputError through.
  report::Report run(const Json& candidate, const std::string& change);

  // The case's outcome, from a run if it is new. Throws Stopped. An invalid case leaves no line in the log.
  Outcome attempt(const Json& candidate, const std::string& change);

  void check_stop() const;
  const Control& control() const { return control_; }
  const std::vector<report::Trial>& trials() const { return trials_; }
  const report::Report& last() const { return last_; }  // of the latest run

 private:
  Runner runner_;
  Control control_;
  std::map<std::string, Outcome> known_;
  std::vector<report::Trial> trials_;
  report::Report last_;
};

// Fills in the step, stage and module of the failed run's first difference.
void locate(const report::Run& run, report::Bisection& bisection);

// Writes the smallest case, if the report has one and `out` names a file, and notes that in the report.
void write_smallest(report::Report& report, const std::string& out);

// Writes the smallest case, publishes the report even if that fails, and returns the exit code.
int conclude(report::Report report, const std::string& out, const std::function<void(const report::Report&)>& publish);

// Throws InputError unless all these files can be written and are distinct. Call it before the search.
report::Targets check_files(const std::string& out, const report::Outputs& outputs);

}  // namespace gradparity::bisect
