"""Runs a command where some system calls are forbidden, as in a strict container: forbid.py NAME,... COMMAND..."""

import ctypes
import errno
import os
import platform
import struct
import sys

NUMBERS = {"ptrace": {"x86_64": 101, "aarch64": 117}[platform.machine()], "landlock": 444}
LOAD, JUMP_IF_EQUAL, RETURN, FAIL, ALLOW = 0x20, 0x15, 0x06, 0x50000, 0x7FFF0000
NO_NEW_PRIVS, SET_SECCOMP = 38, 22

code = [(LOAD, 0, 0, 0)]
for name in sys.argv[1].split(","):
    code += [(JUMP_IF_EQUAL, 0, 1, NUMBERS[name]), (RETURN, 0, 0, FAIL | errno.EPERM)]
code.append((RETURN, 0, 0, ALLOW))
instructions = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *each) for each in code))
prctl = ctypes.CDLL(None).prctl
assert prctl(NO_NEW_PRIVS, 1, 0, 0, 0) == 0
assert prctl(SET_SECCOMP, 2, struct.pack("HP", len(code), ctypes.addressof(instructions)), 0, 0) == 0
os.execvp(sys.argv[2], sys.argv[2:])
