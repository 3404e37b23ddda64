// The data that every report format renders.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "harness/core/error.h"
#include "harness/core/json.h"
#include "harness/diagnose/judgement.h"

namespace gradparity::report {

// The most bytes of optimizer state that a rank keeps, beside what AdamW would keep there.
struct OptimizerBytes {
  std::string optimizer;
  std::vector<Index> by_rank, adamw_by_rank;
};

// One layout in one precision. In JSON the judgement's fields stand beside `layout`.
struct Run {
  std::string layout, precision;
  diagnose::Judgement judgement;
  bool refused = false;  // it never started, as a fault cannot apply to it; `judgement.reason` says why
  std::optional<OptimizerBytes> optimizer_bytes;
  std::map<std::string, std::string> captures;  // "reference", "candidate", "truth": their folders, if on disk
  std::string protection;                       // of the user's files from their command: "private_view" or "diverted"
};

// A scenario's size, before and after bisect.
struct CaseSize {
  Index ranks = 0, layers = 0, steps = 0, rows = 0, features = 0, parameters = 0;
};

// One rerun of bisect.
struct Trial {
  std::string change;   // "without tp"
  std::string outcome;  // a cause, "pass", "refused" or "unknown"
};

struct Bisection {
  // Where: the first difference.
  std::optional<Index> step;
  std::string stage, module;
  std::string kind;           // "logic" or "precision"; empty if not established
  Strings needs, irrelevant;  // ingredients
  std::optional<CaseSize> before, after;
  Json smallest;          // the smallest scenario, or for a user's command the smallest settings
  bool complete = false;  // no single reduction is left; false if time ran out or the user interrupted
  std::vector<Trial> trials;
  std::string out;  // the file that holds `smallest`
};

struct Report {
  std::string name;  // the scenario's or the candidate's
  diagnose::Verdict verdict = diagnose::Verdict::inconclusive;
  std::vector<Run> runs;
  Json scenario;  // resolved; null for diff
  std::map<std::string, std::string> versions;
  std::string command;  // repeats the run, quoted for a shell
  std::string backend, device;
  Strings notes;  // what holds for all runs, the evidence of a sweep among it
  std::optional<Bisection> bisection;
  bool unexpected = false;  // under --expect, a run did not end as the scenario says; the notes tell which
};

// What a report shows first, and exits with: its verdict, but a failure where runs passed that were expected not to.
diagnose::Verdict outcome_of(const Report& report);

ExitCode exit_code(diagnose::Verdict verdict);

// The run's verdict by name, or "refused".
std::string status_of(const Run& run);

// This program's version and its compiler's. The engine adds its libraries.
std::map<std::string, std::string> base_versions();

}  // namespace gradparity::report
