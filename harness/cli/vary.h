// `bisect --vary`: runs a user's recording command under different settings, and judges each capture.
#pragma once

#include <optional>
#include <string>

#include "harness/cli/options.h"

namespace gradparity::cli {

struct VaryOptions {
  Strings settings;  // NAME=A,B,...
  Strings command;
  std::string reference, truth;   // captures; without a reference, the baseline's is
  std::string keep;               // a folder that keeps the captures
  std::optional<double> timeout;  // of one run, in seconds
};

// Returns the exit code.
int bisect_command(const VaryOptions& vary, const BisectOptions& options);

}  // namespace gradparity::cli
