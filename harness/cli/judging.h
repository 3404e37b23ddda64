// What the commands that judge captures share.
#pragma once

#include "harness/capture/capture.h"
#include "harness/cli/commands.h"

namespace gradparity::cli {

struct JudgingOptions {
  Strings bounds, ignored;
  report::Outputs outputs;

  // Throws InputError for a bound that is no number.
  std::vector<diagnose::Override> overrides() const;
};

// --bound, --ignore, --git-bisect and the reports.
void add_judging_flags(CLI::App& command, JudgingOptions& options, Invocation& invocation);

// The run that a capture holds, with its judgement.
report::Run run_of(const capture::Capture& capture, diagnose::Judgement judgement);

// Writes the reports of one run, and returns the exit code. Without a name, it has its capture's.
int publish_run(report::Run run, const JudgingOptions& options, const Invocation& invocation,
                const std::string& name = "");

}  // namespace gradparity::cli
