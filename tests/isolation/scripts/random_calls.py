"""Makes seeded random calls on the files in the working folder, and prints what each gave: random_calls.py SEED"""

import errno
import os
import random
import shutil
import stat
import sys

chance = random.Random(int(sys.argv[1]))
TOP = os.getcwd()


def some_path():
    path = "/".join(chance.choices("abcd", k=chance.choice([1, 1, 2, 2, 2, 3])))
    return chance.choice([path] * 6 + [f"{TOP}/{path}", f"a/../{path}", f"./{path}"])


def write(path, mode):
    with open(path, mode) as file:
        file.write(str(chance.randrange(100)))


def read(path):
    with open(path) as file:
        return file.read()


def inside(folder, action):
    os.chdir(folder)
    try:
        return action()
    finally:
        os.chdir(TOP)


def remove_through_descriptor(folder):
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.unlink(chance.choice("abcd"), dir_fd=descriptor)
        return sorted(os.listdir(descriptor)), sorted(os.listdir(descriptor))
    finally:
        os.close(descriptor)


def change_mode(path):
    if os.path.isfile(path):
        os.chmod(path, 0o700)


def rename(source):
    # The kernel does nothing for two names of one file.
    if os.lstat(source).st_nlink == 1 or os.path.isdir(source):
        os.rename(source, some_path())


def describe(path):
    status = os.lstat(path)
    if stat.S_ISDIR(status.st_mode):
        return {entry.name: (entry.is_symlink(), describe(entry.path)) for entry in sorted(os.scandir(path), key=str)}
    return os.readlink(path).removeprefix(TOP) if stat.S_ISLNK(status.st_mode) else (read(path), status.st_mode)


CALLS = {
    "write": lambda path: write(path, chance.choice(["w", "a", "x", "r+"])),
    "read": read,
    "mkdir": os.mkdir,
    "makedirs": lambda path: os.makedirs(path, exist_ok=True),
    "unlink": os.unlink,
    "rmdir": os.rmdir,
    "rmtree": lambda path: shutil.rmtree(path) if chance.random() < 0.2 else None,
    "rename": rename,
    "link": lambda path: os.link(path, some_path(), follow_symlinks=False),
    "symlink": lambda path: os.symlink(some_path(), path) if chance.random() < 0.3 else None,
    "truncate": lambda path: os.truncate(path, chance.randrange(3)),
    "chmod": change_mode,
    "list": lambda path: sorted(os.listdir(path)),
    "cwd": lambda path: inside(path, os.getcwd).removeprefix(TOP),
    "write inside": lambda path: inside(path, lambda: write(chance.choice(["a", "../b"]), "a")),
    "unlinkat": remove_through_descriptor,
}

for _ in range(300):
    name, path = chance.choice(list(CALLS)), some_path()
    try:
        result = CALLS[name](path)
    except OSError as error:
        # Where a call has two faults, file systems differ in which they name.
        result = "fails" if name in ("rename", "link") else errno.errorcode.get(error.errno)
    print(name, path.removeprefix(TOP), result)
print(describe("."))
