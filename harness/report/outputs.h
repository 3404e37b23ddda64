// Where a command's report goes.
#pragma once

#include <map>
#include <string>
#include <string_view>

#include "harness/report/report.h"

namespace gradparity::report {

// Files; empty for none, and "-" for standard output, which then carries nothing else.
struct Outputs {
  std::string json, junit, markdown, html;
};

// Throws InputError for a file that cannot be written, or for two formats in one place. Call it before the work.
// `others` are further files that the command writes, by flag.
void check(const Outputs& outputs, std::map<std::string, std::string> others = {});

// Writes each file whole or not at all, and prints the terminal report. Throws InputError for what could not be
// written, after it has tried everything. The user's name and home folder are taken out of all but the terminal's.
void publish(const Report& report, const Outputs& outputs);

// Writes those of the files that can be replaced later, for a command that may yet be killed. What cannot be written is
// left for `publish` to report.
void save_draft(const Report& report, const Outputs& outputs);

// Writes to standard output and flushes. Throws InputError if the pipe is closed or the disk is full.
void print(std::string_view text);

}  // namespace gradparity::report
