#include "harness/isolation/scratch_folder.h"

#include <array>
#include <fcntl.h>
#include <filesystem>

namespace gradparity::isolation {

ScratchFolder::ScratchFolder(std::string path) : path_(std::move(path)), lock_path_(join(path_, "lock")) {
  // The last user may remove the folder at any point of this loop.
  for (bool held = false; !held;) {
    if (mkdir(path_.c_str(), 0700) != 0 && errno != EEXIST) fail(errno);
    if (const mode_t type = type_of(path_); type != 0 && type != S_IFDIR) fail(ENOTDIR);
    lock_file_ = Descriptor(open(lock_path_.c_str(), O_RDWR | O_CREAT | O_CLOEXEC | O_NOFOLLOW, 0600));
    if (lock_file_ < 0 && errno == ENOENT) continue;
    if (lock_file_ < 0) fail(errno);
    if (lock(Byte::users, Lock::exclusive, false) && is_still_there()) clear();
    held = lock(Byte::users, Lock::shared, true) && is_still_there();
  }
}

ScratchFolder::~ScratchFolder() {
  try {
    lock(Byte::users, Lock::none, false);  // so that of two who go at once, one finds itself alone
    if (!lock(Byte::users, Lock::exclusive, false) || !is_still_there()) return;
  } catch (const std::system_error&) {
    return;  // the next user clears it
  }
  clear();
  unlink(lock_path_.c_str());
  lock_file_ = Descriptor();  // NFS keeps an open file under another name
  rmdir(path_.c_str());
}

bool ScratchFolder::claim(bool shared) const {
  return lock(Byte::claim, shared ? Lock::shared : Lock::exclusive, false);
}

bool ScratchFolder::lock(Byte byte, Lock kind, bool wait) const {
  constexpr std::array<short, 3> kKinds{F_UNLCK, F_RDLCK, F_WRLCK};
  struct flock range{};
  range.l_type = kKinds.at(static_cast<std::size_t>(kind));
  range.l_start = static_cast<off_t>(byte);
  range.l_len = 1;
  if (TEMP_FAILURE_RETRY(fcntl(lock_file_, wait ? F_SETLKW : F_SETLK, &range)) == 0) return true;
  if (errno != EAGAIN && errno != EACCES) fail(errno);
  return false;
}

bool ScratchFolder::is_still_there() const {
  struct stat held{}, named{};
  return fstat(lock_file_, &held) == 0 && stat(lock_path_.c_str(), &named) == 0 && is_same_file(held, named);
}

void ScratchFolder::clear() const {
  std::error_code error;
  for (std::filesystem::directory_iterator item(path_, error); item != end(item); item.increment(error)) {
    if (item->path() != lock_path_) remove_tree(item->path());
  }
}

}  // namespace gradparity::isolation
