// Reading small files, and writing files whole or not at all.
#pragma once

#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

namespace gradparity::inline core {

using Path = std::filesystem::path;

// The file's bytes. Throws InputError if it cannot be read or is longer than `most`.
std::string read_file(const Path& path, std::size_t most);

// Throws InputError unless `write_file(path, ...)` can be expected to work. Leaves `path` as it is.
void check_writable(const Path& path);

// Writes the parts to a temporary file beside `path`, then renames it, so that an earlier file is replaced only by a
// complete one. A device or pipe is written in place. Throws InputError with the system's reason.
void write_file(const Path& path, const std::vector<std::string_view>& parts);

}  // namespace gradparity::inline core
