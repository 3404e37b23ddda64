// The command line of both programs, and what it says to the engine. The light program parses all of it too, so that
// --help needs no LibTorch.
#pragma once

#include <functional>
#include <optional>
#include <string>

#include "harness/core/box.h"
#include "harness/core/text.h"
#include "harness/report/outputs.h"

namespace gradparity::cli {

// A scenario file, and the flags that replace its values.
struct ScenarioOptions {
  std::string path;
  Strings layouts, precisions, faults;
  std::optional<Index> seed;
  std::optional<Index> layers;
  std::string data;
};

struct LaunchOptions {
  std::string backend, device;  // empty: chosen by the engine
  double timeout = 120;         // seconds
  bool ordered_sums = false;
};

// What the judge gets to see of the engine's runs.
struct EvidenceOptions {
  bool sketch = false;
  bool no_reference = false;
  bool recorder_grade = false;  // only what the recorder can know of a user's run
  bool whole = false;           // never sketches; with neither this nor `sketch`, the run's size decides
};

struct RunOptions {
  ScenarioOptions scenario;
  LaunchOptions launch;
  report::Outputs outputs;
  std::string capture;
  bool expect = false;
  bool git_bisect = false;  // exit as `git bisect run` expects; the engine ends some runs without returning
  std::string command;      // for the report
  EvidenceOptions evidence;
};

struct BisectOptions {
  ScenarioOptions scenario;
  LaunchOptions launch;
  report::Outputs outputs;
  std::string out;
  double budget = 300;  // seconds
  std::string command;  // for the report
};

struct SelftestOptions {
  LaunchOptions launch;
  Strings faults;    // empty: all
  Index random = 0;  // instead of the faults, this many generated correct scenarios
  Index seed = 0;
  EvidenceOptions evidence;
};

// The commands that need LibTorch. Each returns its exit code, or throws InputError or Unavailable.
struct Engine {
  std::function<int(const RunOptions&)> run;
  std::function<int(const BisectOptions&)> bisect;
  std::function<int(const SelftestOptions&)> selftest;
  std::function<int(bool json)> faults;
  std::function<Strings()> versions;  // lines for --version
};

// `git bisect run` skips a commit on 125, and would call it bad on 2 or 3. `main` applies this to what a command
// returns; only code that exits by itself needs to call it.
constexpr int for_git_bisect(int code) { return code == kParity || code == kDivergence ? code : 125; }

// Runs the command and returns its exit code; errors are printed, never thrown. Without an `engine`, a command that
// needs one replaces this process with the `gradparity-engine` beside it.
//
// Under mpirun, a process other than 0 that meets an error keeps quiet and waits for mpirun to end it, so that
// process 0 can say it first, and once. If it is still alive after some seconds, the error was its own, and it speaks.
int main(int argc, char** argv, const Engine* engine);

}  // namespace gradparity::cli
