// Keeping the user's name out of reports, which get attached to public tickets.
#pragma once

#include <string>

#include "harness/report/report.h"

namespace gradparity::report {

// The report with its paths rewritten: the home folder as ~, and a folder named after the user as $USER.
Report anonymous(Report report);

// The arguments as a command for a POSIX shell, which puts the user's own home folder and name back.
std::string anonymous_command(const Strings& arguments);

// A path from a report as it is for this user.
std::string restore_path(std::string path);

}  // namespace gradparity::report
