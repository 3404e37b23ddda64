// The files that a command will write, held against those that it must leave alone.
#pragma once

#include "harness/core/files.h"
#include "harness/report/outputs.h"

namespace gradparity::report {

// Each check throws InputError, and sees through links. Make them before the work, and before any early report.
class Targets {
 public:
  // `others` are further files that the command writes, by flag.
  explicit Targets(const Outputs& outputs, std::map<std::string, std::string> others = {});

  // No target may be this file. `role` names it in the message, as in "the scenario".
  void spare(const Path& input, std::string_view role) const;

  // No target may be a file of the capture in this folder. Other files may lie beside those.
  void spare_capture(const Path& folder, std::string_view role) const;

  // No target may lie in this folder, which a new capture will replace whole, nor take the place of a folder above it.
  void keep_out_of(const Path& folder) const;

 private:
  std::map<std::string, std::string> files_;  // by flag
};

}  // namespace gradparity::report
