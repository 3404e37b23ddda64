// The functions that open a file by calls of their own inside the C library, where no replacement is seen.

#include <cerrno>
#include <climits>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <semaphore.h>
#include <sys/mman.h>
#include <unistd.h>

#include "harness/isolation/preload/client.h"

namespace gradparity::isolation {
namespace {

Decision decide_stream(const char* path, const char* mode) {
  // A stream gets its copy of a large file at once, since its writes are not seen.
  int how = mode[0] == 'r' && std::strchr(mode, '+') == nullptr ? O_RDONLY : O_WRONLY;
  if (mode[0] != 'r') how |= O_CREAT | (mode[0] == 'w' ? O_TRUNC : 0) | (std::strchr(mode, 'x') ? O_EXCL : 0);
  return Decision(call_of(SYS_openat, AT_FDCWD, path, how));
}

// Fills in the XXXXXX of a name until `make` no longer finds it taken.
int make_unused(char* name, int suffix, const auto& make) {
  char* letters = name + std::strlen(name) - suffix - 6;
  for (;;) {
    syscall(SYS_getrandom, letters, 6, 0);
    for (int i = 0; i < 6; ++i) letters[i] = static_cast<char>('a' + static_cast<unsigned char>(letters[i]) % 26);
    if (const int result = make(); result >= 0 || errno != EEXIST) return result;
  }
}

struct SharedMemoryPath {
  SharedMemoryPath(const char* kind, const char* name) {
    std::snprintf(text, sizeof text, "/dev/shm/%s%s", kind, name + std::strspn(name, "/"));
  }

  char text[NAME_MAX + 32];
};

// Lives on after the function returns, so that `dlopen` can end with a jump.
__attribute__((noinline)) const char* library_in_view(const char* path) {
  static thread_local char place[PATH_MAX];
  if (path == nullptr || std::strchr(path, '/') == nullptr || std::strchr(path, '$') != nullptr) return path;
  const Decision decision(call_of(SYS_faccessat, AT_FDCWD, path, F_OK));
  std::snprintf(place, sizeof place, "%s", decision.has_failed() ? path : decision.argument(1));
  return place;
}

}  // namespace

GRADPARITY_REPLACE_BOTH(FILE*, fopen, fopen64, (const char* path, const char* mode)) {
  const Decision decision = decide_stream(path, mode);
  return decision.has_failed() ? nullptr : GRADPARITY_ORIGINAL(fopen)(decision.argument(1), mode);
}

GRADPARITY_REPLACE_BOTH(FILE*, freopen, freopen64, (const char* path, const char* mode, FILE* stream)) {
  if (path == nullptr) return GRADPARITY_ORIGINAL(freopen)(path, mode, stream);
  const Decision decision = decide_stream(path, mode);
  return decision.has_failed() ? nullptr : GRADPARITY_ORIGINAL(freopen)(decision.argument(1), mode, stream);
}

GRADPARITY_REPLACE_BOTH(int, mkostemps, mkostemps64, (char* name, int suffix, int how)) {
  return make_unused(name, suffix, [&] { return open_in_view(name, how | O_RDWR | O_CREAT | O_EXCL, 0600); });
}
GRADPARITY_REPLACE_BOTH(int, mkstemps, mkstemps64, (char* name, int suffix)) {
  return replaced_mkostemps(name, suffix, 0);
}
GRADPARITY_REPLACE_BOTH(int, mkostemp, mkostemp64, (char* name, int how)) { return replaced_mkostemps(name, 0, how); }
GRADPARITY_REPLACE_BOTH(int, mkstemp, mkstemp64, (char* name)) { return replaced_mkostemps(name, 0, 0); }

GRADPARITY_REPLACE(char*, mkdtemp, (char* name)) {
  const auto make = [&] { return static_cast<int>(in_view(SYS_mkdirat, AT_FDCWD, name, 0700)); };
  return make_unused(name, 0, make) < 0 ? nullptr : name;
}

GRADPARITY_REPLACE_BOTH(FILE*, tmpfile, tmpfile64, ()) {
  const int file = open_in_view("/tmp", O_RDWR | O_TMPFILE, 0600);
  return file < 0 ? nullptr : fdopen(file, "w+");
}

GRADPARITY_REPLACE(int, shm_open, (const char* name, int how, unsigned mode)) {
  return open_in_view(SharedMemoryPath("", name).text, how | O_NOFOLLOW | O_CLOEXEC, mode);
}

GRADPARITY_REPLACE(long, shm_unlink, (const char* name)) {
  return in_view(SYS_unlinkat, AT_FDCWD, SharedMemoryPath("", name).text, 0);
}

// A named semaphore is a mapped file. It gets its name only once it has its value.
GRADPARITY_REPLACE(sem_t*, sem_open, (const char* name, int how, unsigned mode, unsigned value)) {
  const SharedMemoryPath path("sem.", name);
  if ((how & O_CREAT) != 0) {
    char fresh[] = "/dev/shm/sem.XXXXXX";
    sem_t first;
    sem_init(&first, 1, value);
    const int file = make_unused(fresh, 0, [&] { return open_in_view(fresh, O_WRONLY | O_CREAT | O_EXCL, mode); });
    if (file < 0) return SEM_FAILED;
    const bool named = write(file, &first, sizeof first) == sizeof first &&
                       in_view(SYS_linkat, AT_FDCWD, &fresh[0], AT_FDCWD, &path.text[0], 0) == 0;
    const int error = errno;
    close(file);
    in_view(SYS_unlinkat, AT_FDCWD, &fresh[0], 0);
    errno = error;
    if (!named && (error != EEXIST || (how & O_EXCL) != 0)) return SEM_FAILED;
  }
  const int file = open_in_view(path.text, O_RDWR | O_CLOEXEC);
  if (file < 0) return SEM_FAILED;
  void* memory = mmap(nullptr, sizeof(sem_t), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  close(file);
  return memory == MAP_FAILED ? SEM_FAILED : static_cast<sem_t*>(memory);
}

GRADPARITY_REPLACE(int, sem_close, (sem_t * semaphore)) { return munmap(semaphore, sizeof(sem_t)); }

GRADPARITY_REPLACE(long, sem_unlink, (const char* name)) {
  return in_view(SYS_unlinkat, AT_FDCWD, SharedMemoryPath("sem.", name).text, 0);
}

// The loader searches the run path of whoever calls it, so this must leave no frame: the library is always optimised.
GRADPARITY_REPLACE(void*, dlopen, (const char* path, int how)) {
  return GRADPARITY_ORIGINAL(dlopen)(library_in_view(path), how);
}

GRADPARITY_REPLACE_BOTH(int, statvfs, statvfs64, (const char* path, void* out)) {
  const Decision decision(call_of(SYS_statfs, path));
  return decision.has_failed() ? -1 : GRADPARITY_ORIGINAL(statvfs)(decision.argument(0), out);
}

}  // namespace gradparity::isolation
