#include "harness/core/files.h"

#include <array>
#include <cerrno>
#include <cstdio>
#include <fcntl.h>
#include <sys/stat.h>
#include <system_error>
#include <unistd.h>

#include "harness/core/error.h"
#include "harness/core/text.h"

namespace gradparity::inline core {
namespace {

namespace fs = std::filesystem;

std::string reason(int error) { return std::generic_category().message(error); }

[[noreturn]] void cannot_write(const Path& path, int error) {
  const char* remedy = error == ENOENT                      ? "create its folder first"
                       : error == ENOSPC || error == EDQUOT ? "free some space, or choose another place"
                                                            : "choose a file that can be written";
  throw InputError("{}: cannot write it: {}; {}", path.string(), reason(error), remedy);
}

// Where the bytes go first, and what that becomes. The two are the same for a device or a pipe.
struct Destination {
  Path temporary, final;
};

Destination destination_of(const Path& path) {
  std::error_code error;
  const fs::file_status status = fs::status(path, error);
  if (fs::is_directory(status) || !path.has_filename()) cannot_write(path, EISDIR);
  if (fs::exists(status) && !fs::is_regular_file(status)) return {path, path};
  Path final = fs::exists(status) ? fs::canonical(path, error) : path;  // a link stays a link
  if (final.empty()) final = path;
  return {final.parent_path() / fmt::format(".gradparity-{}-{}.tmp", getpid(), gettid()), final};
}

// A file that will replace another gets that one's mode and owner before it holds anything.
int create(const Path& temporary, const Path& path) {
  struct stat old{};
  const bool replaces = stat(path.c_str(), &old) == 0 && S_ISREG(old.st_mode);
  const int file = open(temporary.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, replaces ? 0600 : 0666);
  if (file < 0) cannot_write(path, errno);
  if (replaces) {
    // Only root may keep another's ownership, and some file systems have no modes. Neither should cost the report.
    if (fchown(file, old.st_uid, old.st_gid) != 0) std::ignore = fchown(file, -1, old.st_gid);
    fchmod(file, old.st_mode & ACCESSPERMS);
  }
  return file;
}

// Returns 0, or the error.
int write_all(int file, const std::vector<std::string_view>& parts) {
  for (std::string_view part : parts) {
    while (!part.empty()) {
      const ssize_t written = write(file, part.data(), part.size());
      if (written < 0 && errno != EINTR) return errno;
      if (written > 0) part.remove_prefix(written);
    }
  }
  return 0;
}

}  // namespace

std::string read_file(const Path& path, std::size_t most) {
  const auto cannot_read = [&](int error) {
    return InputError("{}: cannot read it: {}; check the path", path.string(), reason(error));
  };
  const int file = open(path.c_str(), O_RDONLY | O_CLOEXEC);
  if (file < 0) throw cannot_read(errno);
  std::string text;
  std::array<char, 65536> buffer{};
  int error = 0;
  while (error == 0 && text.size() <= most) {
    const ssize_t count = read(file, buffer.data(), buffer.size());
    if (count == 0) break;
    if (count > 0) text.append(buffer.data(), count);
    if (count < 0 && errno != EINTR) error = errno;
  }
  close(file);
  if (error != 0) throw cannot_read(error);
  if (text.size() > most) {
    throw InputError("{}: longer than the limit of {}; check that it is the right file", path.string(), in_bytes(most));
  }
  return text;
}

void check_writable(const Path& path) {
  const auto [temporary, final] = destination_of(path);
  if (access(final.c_str(), W_OK) != 0 && errno != ENOENT) cannot_write(path, errno);
  if (temporary == final) return;
  close(create(temporary, path));
  unlink(temporary.c_str());
}

void write_file(const Path& path, const std::vector<std::string_view>& parts) {
  const auto [temporary, final] = destination_of(path);
  const int file = create(temporary, path);
  int error = write_all(file, parts);
  if (close(file) != 0 && error == 0) error = errno;
  if (temporary != final) {
    if (error == 0 && std::rename(temporary.c_str(), final.c_str()) != 0) error = errno;
    if (error != 0) unlink(temporary.c_str());
  }
  if (error != 0) cannot_write(path, error);
}

}  // namespace gradparity::inline core
