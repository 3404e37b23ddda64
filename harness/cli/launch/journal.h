// Puts back the files that a job changed. python/gradparity/launching/journal.py writes the journal.
#pragma once

#include "harness/core/files.h"

namespace gradparity::cli::launch {

// Call once no process of the job is left. Throws Unavailable, and keeps the journal, if a file cannot be put back.
void undo_changes(const Path& journal);

}  // namespace gradparity::cli::launch
