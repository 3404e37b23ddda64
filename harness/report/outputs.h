// Where a command's report goes.
#pragma once

#include <map>
#include <string>
#include <string_view>

#include "harness/core/files.h"
#include "harness/report/report.h"

namespace gradparity::report {

// Files; empty for none, and "-" for standard output, which then carries nothing else.
struct Outputs {
  std::string json, junit, markdown, html;
  bool verbose = false;  // the terminal's report has its details

  // Whether one of the files is standard output, under any of its names.
  bool take_standard_output() const;
};

// Writes each file whole or not at all, and prints the terminal report. Throws InputError for what could not be
// written, after it has tried everything. The user's name and home folder are taken out of all but the terminal's.
void publish(const Report& report, const Outputs& outputs);

// Writes those of the files that can be replaced later, for a command that may yet be killed. What cannot be written is
// left for `publish` to report.
void save_draft(const Report& report, const Outputs& outputs);

// Writes to standard output and flushes. Throws InputError if the pipe is closed or the disk is full.
void print(std::string_view text);

// The files that a command will write. Each check throws InputError, and sees through links. Make them before the work,
// and before any early report.
class Targets {
 public:
  // Each must be writable, and none may be named twice. `others` are further files, by flag.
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

// The report with its paths rewritten: the home folder as ~, and a folder named after the user as $USER.
Report anonymous(Report report);

// The arguments as a command for a POSIX shell, which puts the user's own home folder and name back.
std::string anonymous_command(const Strings& arguments);

// A path from a report as it is for this user.
std::string restore_path(std::string path);

}  // namespace gradparity::report
