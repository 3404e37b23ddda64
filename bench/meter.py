"""Runs a command and writes what it cost: meter.py RESULT LIMITS COMMAND...

Linux counts a parent's peak memory as its child's too, so a command has to be started from a process as small as this.
"""

import json
import os
import resource
import sys
import time


def main(result: str, limits: str, *command: str) -> None:
    for kind, most in json.loads(limits):
        resource.setrlimit(kind, (most, most))
    start = time.perf_counter()
    _, status, usage = os.wait4(os.posix_spawnp(command[0], command, os.environ), 0)
    seconds = time.perf_counter() - start
    cost = (os.waitstatus_to_exitcode(status), seconds, usage.ru_maxrss * 1024, usage.ru_utime + usage.ru_stime)
    with open(result, "w") as file:
        json.dump(cost, file)


if __name__ == "__main__":
    main(*sys.argv[1:])
