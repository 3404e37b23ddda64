#include "harness/isolation/posix.h"

#include <array>
#include <climits>
#include <fcntl.h>
#include <filesystem>
#include <linux/fs.h>
#include <sys/ioctl.h>
#include <sys/sendfile.h>

namespace gradparity::isolation {

std::string join(std::string_view folder, std::string_view name) {
  return std::string(folder).append(folder == "/" ? "" : "/").append(name);
}

std::string parent_of(std::string_view path) {
  return std::string(path.substr(0, std::max<std::size_t>(path.rfind('/'), 1)));
}

std::string_view name_of(std::string_view path) { return path.substr(path.rfind('/') + 1); }

bool is_within(std::string_view path, std::string_view folder) {
  return path.starts_with(folder) && (path.size() == folder.size() || folder == "/" || path[folder.size()] == '/');
}

mode_t type_of(const std::string& path) {
  struct stat status{};
  return lstat(path.c_str(), &status) == 0 ? status.st_mode & S_IFMT : 0;
}

std::string read_link(const std::string& path) {
  std::array<char, PATH_MAX> target;
  return {target.data(),
          static_cast<std::size_t>(std::max<ssize_t>(readlink(path.c_str(), target.data(), target.size()), 0))};
}

bool is_same_file(const struct stat& one, const struct stat& other) {
  return one.st_dev == other.st_dev && one.st_ino == other.st_ino;
}

void copy_file(const std::string& from, const std::string& to) {
  const Descriptor source(checked(open(from.c_str(), O_RDONLY | O_CLOEXEC)));
  const Descriptor target(checked(open(to.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600)));
  struct stat status{};
  checked(fstat(source, &status));
  if (ioctl(target, FICLONE, static_cast<int>(source)) != 0) {
    for (off_t next = 0; (next = lseek(source, next, SEEK_DATA)) >= 0;) {
      const off_t hole = checked(lseek(source, next, SEEK_HOLE));
      checked(lseek(target, next, SEEK_SET));
      while (next < hole && checked(sendfile(target, source, &next, hole - next)) > 0) continue;
    }
    if (errno != ENXIO) fail(errno);
    checked(ftruncate(target, status.st_size));
  }
  const std::array times{status.st_atim, status.st_mtim};
  fchmod(target, status.st_mode & 0777);
  futimens(target, times.data());
}

void remove_tree(const std::string& path) {
  if (type_of(path) == S_IFDIR) {
    chmod(path.c_str(), 0700);
    std::error_code error;
    for (std::filesystem::directory_iterator item(path, error); item != end(item); item.increment(error))
      remove_tree(item->path());
  }
  std::remove(path.c_str());
}

std::vector<char*> pointers_to(std::vector<std::string>& texts) {
  std::vector<char*> pointers;
  for (std::string& text : texts) pointers.push_back(text.data());
  pointers.push_back(nullptr);
  return pointers;
}

}  // namespace gradparity::isolation
