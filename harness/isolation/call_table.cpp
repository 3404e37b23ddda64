#include "harness/isolation/call_table.h"

#include <fcntl.h>
#include <linux/fs.h>
#include <sched.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <vector>

namespace gradparity::isolation {
namespace {

constexpr std::uint32_t kAll = ~0U;

// With AT_EMPTY_PATH these are fstat, which is frequent and needs no view.
constexpr Condition names_a_path(int flags) { return {flags, AT_EMPTY_PATH, 0}; }

std::vector<CallRule> make_rules() {
  using enum Action;
  constexpr int no = kNone;
  return {
      {SYS_faccessat, look, 0, 1},
      {439 /* faccessat2 */, look, 0, 1, 3},
      {SYS_statx, look, 0, 1, 2, true, names_a_path(2)},
      {SYS_statfs, look, no, 0},
      {SYS_getxattr, look, no, 0},
      {SYS_lgetxattr, look, no, 0, no, false},
      {SYS_listxattr, look, no, 0},
      {SYS_llistxattr, look, no, 0, no, false},
      {SYS_chdir, look, no, 0},
      {SYS_inotify_add_watch, look, no, 1},
      {SYS_newfstatat, status, 0, 1, 3, true, names_a_path(3)},
      {SYS_readlinkat, read_link, 0, 1, no, false},
      {SYS_openat, open, 0, 1},
      {SYS_mkdirat, create, 0, 1, no, false},
      {SYS_mknodat, create, 0, 1, no, false},
      {SYS_symlinkat, create, 1, 2, no, false},
      {SYS_fchmod, change, 0},
      {SYS_fchmodat, change, 0, 1},
      {kLastKnownCall, change, 0, 1, 3},
      {SYS_fchown, change, 0},
      {SYS_fchownat, change, 0, 1, 4},
      {SYS_utimensat, change, 0, 1, 3},
      {SYS_setxattr, change, no, 0},
      {SYS_lsetxattr, change, no, 0, no, false},
      {SYS_fsetxattr, change, 0},
      {SYS_removexattr, change, no, 0},
      {SYS_lremovexattr, change, no, 0, no, false},
      {SYS_fremovexattr, change, 0},
      {SYS_ioctl, change, 0, no, no, true, {1, kAll, FS_IOC_SETFLAGS}},
      {SYS_ioctl, change, 0, no, no, true, {1, kAll, FS_IOC_FSSETXATTR}},
      {SYS_truncate, truncate, no, 0},
      {SYS_unlinkat, remove, 0, 1, 2, false},
      {SYS_renameat, rename, 0, 1, no, false},
      {SYS_renameat2, rename, 0, 1, 4, false},
      {SYS_linkat, link, 0, 1, 4, false},
      {SYS_execve, run, no, 0},
      {SYS_execveat, run, 0, 1, 4},
      {SYS_getdents64, list, 0},
      {SYS_getcwd, working_folder},
      {SYS_bind, bind},
      {SYS_connect, connect},
      {SYS_mmap, map, 4, no, no, true, {3, MAP_SHARED | MAP_ANONYMOUS, MAP_SHARED}},
      {SYS_write, write, 0},
      {SYS_writev, write, 0},
      {SYS_pwrite64, write, 0},
      {SYS_pwritev, write, 0},
      {SYS_pwritev2, write, 0},
      {SYS_ftruncate, write, 0},
      {SYS_fallocate, write, 0},
      {SYS_sendfile, write, 0},
      {SYS_copy_file_range, write, 2},
      {SYS_fcntl, lock, 0, no, no, true, {1, kAll, F_SETLK}},
      {SYS_fcntl, lock, 0, no, no, true, {1, kAll, F_SETLKW}},
      {SYS_fcntl, lock, 0, no, no, true, {1, kAll, F_OFD_SETLK}},
      {SYS_fcntl, lock, 0, no, no, true, {1, kAll, F_OFD_SETLKW}},
      {SYS_mount, remount},
      {SYS_umount2, remount},
      {SYS_chroot, remount},
      {SYS_pivot_root, remount},
      {SYS_setns, remount, no, no, no, true, {1, kAll, CLONE_NEWNET, false}},
      {SYS_acct, absent},
      {SYS_swapon, absent},
      {SYS_name_to_handle_at, absent},
      {SYS_open_by_handle_at, absent},
      {425 /* io_uring_setup */, absent},
      {428 /* open_tree */, absent},
      {429 /* move_mount */, absent},
      {430 /* fsopen */, absent},
      {433 /* fspick */, absent},
      {437 /* openat2 */, absent},
      {442 /* mount_setattr */, absent},
#ifdef __x86_64__  // newer architectures have only the calls above
      {SYS_access, look, no, 0},
      {SYS_stat, status, no, 0},
      {SYS_lstat, status, no, 0, no, false},
      {SYS_readlink, read_link, no, 0, no, false},
      {SYS_open, open, no, 0},
      {SYS_creat, open_emptied, no, 0},
      {SYS_mkdir, create, no, 0, no, false},
      {SYS_mknod, create, no, 0, no, false},
      {SYS_symlink, create, no, 1, no, false},
      {SYS_chmod, change, no, 0},
      {SYS_chown, change, no, 0},
      {SYS_lchown, change, no, 0, no, false},
      {SYS_utime, change, no, 0},
      {SYS_utimes, change, no, 0},
      {SYS_futimesat, change, 0, 1},
      {SYS_unlink, remove, no, 0, no, false},
      {SYS_rmdir, remove_folder, no, 0, no, false},
      {SYS_rename, rename, no, 0, no, false},
      {SYS_link, link, no, 0, no, false},
      {SYS_getdents, absent},
#endif
  };
}

}  // namespace

std::span<const CallRule> call_rules() {
  static const std::vector<CallRule> rules = make_rules();
  return rules;
}

}  // namespace gradparity::isolation
