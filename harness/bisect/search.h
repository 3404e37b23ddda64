// The two searches: for the smallest failing scenario, and for the fewest settings that make a user's job diverge.
#pragma once

#include "harness/bisect/reruns.h"

namespace gradparity::bisect {

// From a failing scenario to where it fails, what that needs, and the smallest case with the same cause.
struct Subject {
  Json scenario;  // valid and resolved, with every default of the model filled in
  Runner run;     // gets scenarios with one layout and one precision
  std::function<report::CaseSize(const Json&)> measure;
  // Gets the report so far whenever the best case changes, for a caller that may have to end at once. Optional.
  std::function<void(const report::Report&)> on_best;
};

// Bisects the first of the scenario's runs that fails. The report holds that run and the bisection, whose smallest
// case is the best so far if the search was stopped. If no run fails it holds them all, and no bisection.
report::Report bisect_scenario(const Subject& subject, const Control& control);

// The fewest settings of a user's own job that make it diverge.
struct Setting {
  std::string name;
  Strings values;      // the baseline's first
  std::string change;  // in words, where NAME=VALUE would not say it
};

// Reads each NAME=A,B,... Throws InputError.
std::vector<Setting> parse_settings(const Strings& flags);

// `run` gets an object with every setting's value, the baseline first of all. The verdict is "fail" with the run that
// changes the fewest settings, and "pass" only if every combination ran and passed.
// With `all_must_fail`, nothing more is tried if the run with every change does not fail.
report::Report bisect_settings(const std::vector<Setting>& settings, const Runner& run, const Control& control,
                               bool all_must_fail = false);

// The flags and variables in which a bad command differs from a good one, as settings whose values are their words.
class CommandPair {
 public:
  CommandPair(const Strings& good, const Strings& bad);

  const std::vector<Setting>& settings() const { return settings_; }

  // The command with these settings' values.
  Strings command(const Json& values) const;

 private:
  struct Unit {
    std::string name;
    Strings good, bad;  // either may be empty
  };

  std::vector<Unit> units_;  // in the order of the command
  std::vector<Setting> settings_;
};

// As a POSIX shell would. Throws InputError, naming `flag`, for anything but one plain command.
Strings words_of(const std::string& command, std::string_view flag);

}  // namespace gradparity::bisect
