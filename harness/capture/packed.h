// Reading safetensors as strictly as the official library does. Private: it is not installed.
#pragma once

#include "harness/capture/safetensors.h"

namespace gradparity::capture {

// As `read_safetensors`, and throws InputError unless every byte after the header belongs to exactly one tensor.
Safetensors read_packed_safetensors(const Path& path);

}  // namespace gradparity::capture
