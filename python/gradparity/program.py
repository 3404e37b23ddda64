"""Finds the C++ program, and hands the `gradparity` command over to it."""

import os
import sys
from pathlib import Path

from .errors import InputError, say


def find_program() -> Path:
    """The program that GRADPARITY_PROGRAM names, or else the copy in this package."""
    named = os.environ.get("GRADPARITY_PROGRAM")
    program = Path(named).absolute() if named else Path(__file__).parent / "bin" / "gradparity"
    if program.is_file() and os.access(program, os.X_OK):
        return program
    if named:
        raise InputError(f"GRADPARITY_PROGRAM is {named}, which is not a program; correct it or unset it")
    raise InputError(f"{program} is missing; install the package with pip, or set GRADPARITY_PROGRAM to a built copy")


def main() -> None:
    try:
        program = find_program()
    except InputError as error:
        say(str(error))
        sys.exit(2)
    os.execv(program, [str(program), *sys.argv[1:]])
