// Listing a folder, and the paths of folders. The C library's own functions would make their system calls unseen.

#include <cerrno>
#include <climits>
#include <cstddef>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <dirent.h>
#include <unistd.h>

#include "harness/isolation/preload/client.h"

namespace gradparity::isolation {

// Stands for a DIR, so every function that takes one is replaced.
struct OpenFolder {
  int descriptor;
  long next, end, position;
  alignas(dirent64) char records[1 << 15];
};

GRADPARITY_REPLACE(OpenFolder*, fdopendir, (int descriptor)) {
  auto* folder = static_cast<OpenFolder*>(descriptor < 0 ? nullptr : std::calloc(1, sizeof(OpenFolder)));
  if (folder != nullptr) folder->descriptor = descriptor;
  return folder;
}

GRADPARITY_REPLACE(OpenFolder*, opendir, (const char* path)) {
  return replaced_fdopendir(open_in_view(path, O_RDONLY | O_DIRECTORY | O_CLOEXEC));
}

GRADPARITY_REPLACE_BOTH(dirent64*, readdir, readdir64, (OpenFolder * folder)) {
  if (folder->next >= folder->end) {
    folder->next = 0;
    folder->end = in_view(SYS_getdents64, folder->descriptor, &folder->records[0], sizeof folder->records);
    if (folder->end <= 0) return nullptr;
  }
  auto* entry = reinterpret_cast<dirent64*>(folder->records + folder->next);
  folder->next += entry->d_reclen;
  ++folder->position;
  return entry;
}

GRADPARITY_REPLACE_BOTH(int, readdir_r, readdir64_r, (OpenFolder * folder, dirent64* entry, dirent64** result)) {
  const dirent64* next = replaced_readdir(folder);
  const std::size_t size = next == nullptr ? 0 : offsetof(dirent64, d_name) + std::strlen(next->d_name) + 1;
  *result = next == nullptr ? nullptr : static_cast<dirent64*>(std::memcpy(entry, next, size));
  return folder->end < 0 ? errno : 0;
}

GRADPARITY_REPLACE(void, seekdir, (OpenFolder * folder, long position)) {
  folder->next = folder->end = folder->position = 0;
  lseek(folder->descriptor, 0, SEEK_SET);
  while (folder->position < position && replaced_readdir(folder) != nullptr) continue;
}

GRADPARITY_REPLACE(void, rewinddir, (OpenFolder * folder)) { replaced_seekdir(folder, 0); }
GRADPARITY_REPLACE(long, telldir, (OpenFolder * folder)) { return folder->position; }
GRADPARITY_REPLACE(int, dirfd, (OpenFolder * folder)) { return folder->descriptor; }

GRADPARITY_REPLACE(int, closedir, (OpenFolder * folder)) {
  const int descriptor = folder == nullptr ? -1 : folder->descriptor;
  std::free(folder);
  return close(descriptor);
}

GRADPARITY_REPLACE(char*, getcwd, (char* out, std::size_t size)) {
  char path[PATH_MAX];
  if (out != nullptr) return in_view(SYS_getcwd, out, size) < 0 ? nullptr : out;
  return in_view(SYS_getcwd, &path[0], sizeof path) < 0 ? nullptr : strdup(path);
}

GRADPARITY_REPLACE_BOTH(char*, realpath, __realpath_chk, (const char* given, char* out)) {
  const int file = open_in_view(given, O_PATH | O_CLOEXEC);
  if (file < 0) return nullptr;
  char link[32], path[PATH_MAX] = {};
  std::snprintf(link, sizeof link, "/proc/self/fd/%d", file);
  const long size = in_view(SYS_readlinkat, AT_FDCWD, &link[0], &path[0], sizeof path - 1);
  close(file);
  if (size < 0) return nullptr;
  return out == nullptr ? strdup(path) : static_cast<char*>(std::memcpy(out, path, size + 1));
}

}  // namespace gradparity::isolation
