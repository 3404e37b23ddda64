// What `check` and `record` put into --out. A job records into the scratch folder, and never sees --out itself change.
#pragma once

#include "harness/core/files.h"

namespace gradparity::launch {

// `check` keeps a run as the folder NAME and the file NAME.log, whose first line names the run. That line is how a
// later check knows both for its own.

// Throws InputError if either is there and is not from a check.
void check_is_ours(const Path& kept);

// Removes both, after the same test.
void remove_kept_run(const Path& kept);

void keep_run(const Path& recorded, std::string_view output, const Path& kept);

// `record` puts its files beside whatever else is in the folder.

// Throws InputError if the folder holds a capture that may not be replaced, or another file under a capture's name.
void check_room_for_capture(const Path& out, bool overwrite);

// Moves the files in, beside those that other nodes have of the same run. Those of other runs go, if `overwrite`.
void add_capture(const Path& recorded, const Path& out, bool overwrite);

}  // namespace gradparity::launch
