// Which files a checkpoint is read from. Private: it is not installed.
#pragma once

#include <vector>

#include "harness/core/files.h"

namespace gradparity::reference {

// Its config, its index and its weights. Throws InputError if the folder has no weights.
std::vector<Path> checkpoint_files(const Path& folder);

}  // namespace gradparity::reference
