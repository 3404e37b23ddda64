
#include <cstdlib>
#include <cstring>
#include <sys/stat.h>

#include "harness/isolation/preload/client.h"
#include "harness/isolation/protection.h"

namespace gradparity::isolation {
namespace {

constexpr std::size_t kLongest = 1024;  // a longer path is left to the supervisor

// See Stores::marks. The first call is made while the program loads, before it can change its environment.
const char* marks_folder() {
  static char folder[kLongest];
  static bool looked = false;
  if (!looked) {
    const char* named = std::getenv(kMarksVariable);
    if (named != nullptr && std::strlen(named) < kLongest) std::memcpy(folder, named, std::strlen(named));
    looked = true;
  }
  return folder[0] == '\0' ? nullptr : folder;
}

// Follows a path through the real file system's links, as far as the marks allow.
class RealPath {
 public:
  explicit RealPath(const char* marks) : path_(buffer_ + std::strlen(marks)) {
    std::memcpy(buffer_, marks, path_ - buffer_);
    cut(0);
  }

  bool start_at_working_folder() {
    if (call_with_password(call_of(SYS_getcwd, path_, kLongest)) < 0 || path_[0] != '/') return false;
    cut(path_[1] == '\0' ? 0 : std::strlen(path_));
    return true;
  }

  // False if the view may differ on the way, or if it is too much trouble to tell.
  bool walk(const char* rest, bool follow, int links = 0) {
    for (std::size_t size = 0; *(rest += size + std::strspn(rest + size, "/")) != '\0';) {
      size = std::strcspn(rest, "/");
      const bool is_last = rest[size] == '\0';
      if (size == 1 && rest[0] == '.') continue;
      if (size == 2 && rest[0] == '.' && rest[1] == '.') {
        if (mark() == S_IFREG) return false;
        go_up();
      } else if (!append(rest, size) || ((follow || !is_last) && !follow_if_link(links))) {
        return false;
      }
    }
    return true;
  }

  // S_IFREG if the job has changed this or a folder above it, S_IFDIR if only something inside it, and else 0.
  mode_t mark() const {
    if (std::strstr(path_, "/.gradparity-") != nullptr) return S_IFREG;  // in a store
    struct stat status{};
    if (call_with_password(call_of(SYS_newfstatat, AT_FDCWD, &buffer_[0], &status, 0)) == 0)
      return status.st_mode & S_IFMT;
    return errno == ENOENT ? 0 : S_IFREG;
  }

 private:
  void cut(std::size_t size) { path_[size_ = size] = '\0'; }
  void go_up() { cut(size_ == 0 ? 0 : std::strrchr(path_, '/') - path_); }

  bool append(const char* name, std::size_t size) {
    if (size_ + size + 2 > kLongest) return false;
    path_[size_] = '/';
    std::memcpy(path_ + size_ + 1, name, size);
    cut(size_ + size + 1);
    return true;
  }

  bool follow_if_link(int links) {
    static thread_local char plain[256];  // the last path that was found to have no link; the next is often near it
    if (size_ < sizeof plain && std::strncmp(plain, path_, size_) == 0 && plain[size_] == '/') return true;
    char target[256];
    const long size = call_with_password(call_of(SYS_readlinkat, AT_FDCWD, path_, &target[0], sizeof target));
    if (size < 0) {
      if (errno == EINVAL && size_ < sizeof plain) std::memcpy(plain, path_, size_ + 1);
      return true;
    }
    if (size == sizeof target || links > 4 || std::strncmp(path_, "/proc/", 6) == 0 || mark() != 0) return false;
    target[size] = '\0';
    target[0] == '/' ? cut(0) : go_up();
    return walk(target, true, links + 1);
  }

  char buffer_[2 * kLongest];  // the marks' folder, and then the path
  char* path_;
  std::size_t size_ = 0;
};

}  // namespace

bool needs_no_view(const Call& call) {
  const auto& [number, arguments, is_answered, answer] = call;
  const bool opens = number == SYS_openat, stats = number == SYS_newfstatat;
  const bool reads =
      stats || number == SYS_faccessat || number == SYS_readlinkat || (opens && (arguments[2] & kWritingFlags) == 0);
  const auto* given = reinterpret_cast<const char*>(arguments[1]);
  if (!reads || given == nullptr || marks_folder() == nullptr) return false;

  RealPath path(marks_folder());
  if (given[0] != '/' && (static_cast<int>(arguments[0]) != AT_FDCWD || !path.start_at_working_folder())) return false;
  const bool follow = stats   ? (arguments[3] & AT_SYMLINK_NOFOLLOW) == 0
                      : opens ? (arguments[2] & O_NOFOLLOW) == 0
                              : number == SYS_faccessat;
  if (!path.walk(given, follow)) return false;
  const mode_t mark = path.mark();
  return mark == 0 || (mark == S_IFDIR && !(stats && follow));  // `stat` gives the time of the job's last change in it
}

long call_with_password(const Call& call) {
  const auto& given = call.arguments;
  const long result = syscall(call.number, given[0], given[1], given[2], given[3], given[4], kPassword);
  syscall(SYS_getpid, 0, 0, 0, 0, 0, 0L);  // so that the next call does not find the password in its register
  return result;
}

}  // namespace gradparity::isolation
