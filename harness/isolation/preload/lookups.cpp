// The functions that mostly only read. Some are named twice, as programs built for an older C library call them.

#include "harness/isolation/preload/client.h"

namespace gradparity::isolation {

GRADPARITY_FORWARD_BOTH(open, open64, (Word path, Word how, Word mode), SYS_openat, kHere, path, how, mode)
GRADPARITY_FORWARD_BOTH(__open_2, __open64_2, (Word path, Word how), SYS_openat, kHere, path, how)
GRADPARITY_FORWARD_BOTH(openat, openat64, (Word at, Word path, Word how, Word mode), SYS_openat, at, path, how, mode)
GRADPARITY_FORWARD_BOTH(__openat_2, __openat64_2, (Word at, Word path, Word how), SYS_openat, at, path, how)
GRADPARITY_FORWARD_BOTH(stat, stat64, (Word path, Word out), SYS_newfstatat, kHere, path, out, 0)
GRADPARITY_FORWARD_BOTH(__xstat, __xstat64, (Word, Word path, Word out), SYS_newfstatat, kHere, path, out, 0)
GRADPARITY_FORWARD_BOTH(lstat, lstat64, (Word path, Word out), SYS_newfstatat, kHere, path, out, kNoFollow)
GRADPARITY_FORWARD_BOTH(__lxstat, __lxstat64, (Word, Word path, Word out), SYS_newfstatat, kHere, path, out, kNoFollow)
GRADPARITY_FORWARD_BOTH(fstatat, fstatat64, (Word at, Word path, Word out, Word how), SYS_newfstatat, at, path, out,
                        how)
GRADPARITY_FORWARD_BOTH(__fxstatat, __fxstatat64, (Word, Word at, Word path, Word out, Word how), SYS_newfstatat, at,
                        path, out, how)
GRADPARITY_FORWARD(access, (Word path, Word mode), SYS_faccessat, kHere, path, mode)
GRADPARITY_FORWARD(readlink, (Word path, Word out, Word size), SYS_readlinkat, kHere, path, out, size)
GRADPARITY_FORWARD(readlinkat, (Word at, Word path, Word out, Word size), SYS_readlinkat, at, path, out, size)

}  // namespace gradparity::isolation
