// Parsing the headers of captures, which on a large job add up to gigabytes of JSON.
#pragma once

#include "harness/core/json_tree.h"

namespace gradparity::capture {

// Accepts and refuses what `parse_json` does. `part` says which of the file's texts this is, if it is malformed.
// One thread at a time may read the tree.
std::unique_ptr<const JsonTree> parse_header(std::string_view text, const std::string& source, std::string_view part);

}  // namespace gradparity::capture
