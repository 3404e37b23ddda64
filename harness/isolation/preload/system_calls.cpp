// The functions that are one system call each.

#include <cerrno>
#include <sys/time.h>
#include <utime.h>

#include "harness/isolation/preload/client.h"

namespace gradparity::isolation {

constexpr int kEmptied = O_WRONLY | O_CREAT | O_TRUNC;

GRADPARITY_FORWARD_BOTH(creat, creat64, (Word path, Word mode), SYS_openat, kHere, path, kEmptied, mode)
GRADPARITY_FORWARD_BOTH(truncate, truncate64, (Word path, Word size), SYS_truncate, path, size)

GRADPARITY_FORWARD(statx, (Word at, Word path, Word how, Word mask, Word out), SYS_statx, at, path, how, mask, out)
GRADPARITY_FORWARD_BOTH(statfs, statfs64, (Word path, Word out), SYS_statfs, path, out)
GRADPARITY_FORWARD_BOTH(eaccess, euidaccess, (Word path, Word mode), SYS_faccessat, kHere, path, mode)
GRADPARITY_FORWARD(faccessat, (Word at, Word path, Word mode, Word how), 439 /* faccessat2 */, at, path, mode, how)
GRADPARITY_FORWARD(getxattr, (Word path, Word name, Word out, Word size), SYS_getxattr, path, name, out, size)
GRADPARITY_FORWARD(lgetxattr, (Word path, Word name, Word out, Word size), SYS_lgetxattr, path, name, out, size)
GRADPARITY_FORWARD(listxattr, (Word path, Word out, Word size), SYS_listxattr, path, out, size)
GRADPARITY_FORWARD(llistxattr, (Word path, Word out, Word size), SYS_llistxattr, path, out, size)
GRADPARITY_FORWARD(chdir, (Word path), SYS_chdir, path)

GRADPARITY_FORWARD(mkdir, (Word path, Word mode), SYS_mkdirat, kHere, path, mode)
GRADPARITY_FORWARD(mkdirat, (Word at, Word path, Word mode), SYS_mkdirat, at, path, mode)
GRADPARITY_FORWARD(mkfifo, (Word path, Word mode), SYS_mknodat, kHere, path, mode | S_IFIFO, 0)
GRADPARITY_FORWARD(symlink, (Word target, Word path), SYS_symlinkat, target, kHere, path)
GRADPARITY_FORWARD(symlinkat, (Word target, Word at, Word path), SYS_symlinkat, target, at, path)
GRADPARITY_FORWARD(link, (Word from, Word to), SYS_linkat, kHere, from, kHere, to, 0)
GRADPARITY_FORWARD(linkat, (Word at, Word from, Word in, Word to, Word how), SYS_linkat, at, from, in, to, how)
GRADPARITY_FORWARD(rename, (Word from, Word to), SYS_renameat, kHere, from, kHere, to)
GRADPARITY_FORWARD(renameat, (Word at, Word from, Word in, Word to), SYS_renameat, at, from, in, to)
GRADPARITY_FORWARD(renameat2, (Word at, Word from, Word in, Word to, Word how), SYS_renameat2, at, from, in, to, how)
GRADPARITY_FORWARD(unlink, (Word path), SYS_unlinkat, kHere, path, 0)
GRADPARITY_FORWARD(unlinkat, (Word at, Word path, Word how), SYS_unlinkat, at, path, how)
GRADPARITY_FORWARD(rmdir, (Word path), SYS_unlinkat, kHere, path, AT_REMOVEDIR)

GRADPARITY_FORWARD(chmod, (Word path, Word mode), SYS_fchmodat, kHere, path, mode)
GRADPARITY_FORWARD(fchmod, (Word file, Word mode), SYS_fchmod, file, mode)
GRADPARITY_FORWARD(fchmodat, (Word at, Word path, Word mode), SYS_fchmodat, at, path, mode)
GRADPARITY_FORWARD(chown, (Word path, Word user, Word group), SYS_fchownat, kHere, path, user, group, 0)
GRADPARITY_FORWARD(lchown, (Word path, Word user, Word group), SYS_fchownat, kHere, path, user, group, kNoFollow)
GRADPARITY_FORWARD(fchown, (Word file, Word user, Word group), SYS_fchown, file, user, group)
GRADPARITY_FORWARD(fchownat, (Word at, Word path, Word user, Word group, Word how), SYS_fchownat, at, path, user, group,
                   how)
GRADPARITY_FORWARD(utimensat, (Word at, Word path, Word times, Word how), SYS_utimensat, at, path, times, how)
GRADPARITY_FORWARD(futimens, (Word file, Word times), SYS_utimensat, file, 0, times, 0)
GRADPARITY_FORWARD(fsetxattr, (Word file, Word name, Word value, Word size, Word how), SYS_fsetxattr, file, name, value,
                   size, how)
GRADPARITY_FORWARD(setxattr, (Word path, Word name, Word value, Word size, Word how), SYS_setxattr, path, name, value,
                   size, how)

GRADPARITY_FORWARD(lsetxattr, (Word path, Word name, Word value, Word size, Word how), SYS_lsetxattr, path, name, value,
                   size, how)
GRADPARITY_FORWARD(removexattr, (Word path, Word name), SYS_removexattr, path, name)
GRADPARITY_FORWARD(lremovexattr, (Word path, Word name), SYS_lremovexattr, path, name)
GRADPARITY_FORWARD(fremovexattr, (Word file, Word name), SYS_fremovexattr, file, name)
GRADPARITY_FORWARD(lchmod, (Word path, Word mode), SYS_fchmodat, kHere, path, mode)

static long set_times(Word at, Word path, const timeval* given, int how) {
  if (given == nullptr) return in_view(SYS_utimensat, at, path, 0, how);
  const timespec times[] = {{given[0].tv_sec, given[0].tv_usec * 1000}, {given[1].tv_sec, given[1].tv_usec * 1000}};
  return in_view(SYS_utimensat, at, path, &times[0], how);
}

GRADPARITY_REPLACE(long, utimes, (Word path, const timeval* given)) { return set_times(kHere, path, given, 0); }
GRADPARITY_REPLACE(long, lutimes, (Word path, const timeval* given)) {
  return set_times(kHere, path, given, kNoFollow);
}
GRADPARITY_REPLACE(long, futimes, (Word file, const timeval* given)) { return set_times(file, 0, given, 0); }

GRADPARITY_REPLACE(long, utime, (Word path, const utimbuf* given)) {
  if (given == nullptr) return set_times(kHere, path, nullptr, 0);
  const timeval times[] = {{given->actime, 0}, {given->modtime, 0}};
  return set_times(kHere, path, &times[0], 0);
}

GRADPARITY_REPLACE(long, remove, (Word path)) {
  const long result = replaced_unlink(path);
  return result != 0 && errno == EISDIR ? replaced_rmdir(path) : result;
}

GRADPARITY_FORWARD(bind, (Word socket, Word address, Word size), SYS_bind, socket, address, size)
GRADPARITY_FORWARD(connect, (Word socket, Word address, Word size), SYS_connect, socket, address, size)

}  // namespace gradparity::isolation
