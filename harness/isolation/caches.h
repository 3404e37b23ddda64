// Lets compilers' and downloads' caches keep what a job has added, so that the next run need not make it again.
#pragma once

#include "harness/isolation/view.h"

namespace gradparity::isolation {

// Adds the job's new files to the real caches, and replaces none. Call it only after a job that was not cut short,
// whose files are whole. What cannot be added is left out.
void keep_new_cache_files(const View& view);

}  // namespace gradparity::isolation
