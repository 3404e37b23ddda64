"""Sorts sources into groups, and writes a file that includes each group: python unity.py ROOT STEM SOURCE...

Prints those files, STEM0.cpp and so on, as a CMake list. Sources keep names to themselves in unnamed namespaces, which
a unity build merges: a name could then be defined twice, or in silence take a call that was meant for another. So two
sources share a group only if neither has a private name that the other uses for something else. Names are told by
their spelling, which errs towards keeping sources apart.
"""

import ctypes
import math
import re
import sys
from functools import cache
from itertools import pairwise
from pathlib import Path

# Bounds the compiler's memory, and leaves work for several cores.
LINES_A_GROUP = 3000

NOT_CODE = re.compile(
    r"""//[^\n]*|/\*.*?\*/|R"(\w*)\(.*?\)\1"|"(?:\\.|[^"\\])*"|(?<!\w)'(?:\\.|[^'\\])*'|^\#[^\n]*""",
    re.DOTALL | re.MULTILINE,
)
TOKEN = re.compile(r"\w+|::|->|\S")
REACHES_LATER_FILES = re.compile(r"^(#\s*(define|undef|pragma)|using namespace)\b", re.MULTILINE)
KEYWORDS = {"namespace", "const", "noexcept", "final", "requires", "decltype", "static_assert", "true", "false"}


@cache
def tokens_of(file: Path) -> list[str]:
    return TOKEN.findall(NOT_CODE.sub(" ", file.read_text(encoding="utf-8")))


@cache
def mentions(file: Path) -> frozenset[str]:
    """The names that it uses unqualified. No private name of another file can take the place of the others."""
    return frozenset(name for before, name in pairwise(["", *tokens_of(file)]) if before not in (".", "->", "::"))


@cache
def includes(file: Path, root: Path) -> set[Path]:
    names = re.findall(r'^#include "(.*)"', file.read_text(encoding="utf-8"), re.MULTILINE)
    return {root / name for name in names if (root / name).exists()}


def headers_of(file: Path, root: Path) -> set[Path]:
    """The project's headers that it includes, also through others."""
    found: set[Path] = set()
    waiting = [file]
    while waiting:
        fresh = includes(waiting.pop(), root) - found
        found |= fresh
        waiting += fresh
    return found


@cache
def declarations(file: Path) -> tuple[set[str], set[str]]:
    """The names that it declares in unnamed namespaces, and those in named ones."""
    unnamed: set[str] = set()
    named: set[str] = set()
    scopes: list[str] = []
    statement: list[str] = []  # so far, without what is in brackets
    tokens = tokens_of(file)
    for before, token, after in zip(["", *tokens], tokens, [*tokens[1:], ""], strict=False):
        outside = "other" not in scopes
        if token in "({[":
            if statement == ["namespace"]:
                scopes.append("unnamed")
            elif "namespace" in statement or ("enum" in statement and "class" not in statement):
                scopes.append("named" if "namespace" in statement else "enum")
            else:
                scopes.append("other")
            if token == "{":
                statement = []
        elif token in ")}]":
            scopes.pop()
        elif outside and (token == ";" or (token == "," and scopes[-1:] == ["enum"])):
            statement = []
        elif outside:
            ends_a_name = after in "({[=;:" or after == "final" or token == "operator" or scopes[-1:] == ["enum"]
            past_the_name = {"=", ":", "namespace"} & set(statement) and statement[0] != "template"
            if token.isidentifier() and ends_a_name and not past_the_name and before not in ("::", "->"):
                (unnamed if "unnamed" in scopes or "static" in statement else named).add(token)
            statement.append(token)
        if token == "}":
            statement = []
    return unnamed - KEYWORDS, named - KEYWORDS


@cache
def in_libc(name: str) -> bool:
    return hasattr(ctypes.CDLL(None), name)


@cache
def subject_of(file: Path) -> str:
    """The namespace below the project's that it writes in; empty if all see into that, as into the inline `core`."""
    found = re.search(r"^namespace \w+::(\w+)(::| \{)", file.read_text(encoding="utf-8"), re.MULTILINE)
    return found[1] if found else ""


class Source:
    def __init__(self, file: Path, root: Path) -> None:
        text = file.read_text(encoding="utf-8")
        self.file, self.headers, self.lines = file, headers_of(file, root), text.count("\n")
        self.last = bool(REACHES_LATER_FILES.search(text))
        unnamed, named = declarations(file)
        self.private = unnamed | named.difference(*map(mentions, self.headers))
        self.declared = unnamed.union(named, *(declarations(header)[1] for header in self.headers))

    def disturbs(self, other: "Source") -> bool:
        """Whether one of its private names is in sight where the other means a namespace's own, or the C library's."""
        subject = subject_of(self.file)
        newly_seen = {other.file, *(other.headers - self.headers)}
        return any(
            name in other.declared or in_libc(name)
            for file in newly_seen
            if not subject or subject_of(file) == subject
            for name in self.private & mentions(file)
        )


def group(sources: list[Source]) -> list[list[Source]]:
    """As few groups as it finds, of like size. The sources with the most clashes choose first."""
    clashes = {a: {b for b in sources if a.disturbs(b) or b.disturbs(a) or (a.last and b.last)} for a in sources}
    groups: list[list[Source]] = [[] for _ in range(math.ceil(sum(each.lines for each in sources) / LINES_A_GROUP))]
    for source in sorted(sources, key=lambda source: -len(clashes[source])):
        fitting = [members for members in groups if clashes[source].isdisjoint(members)]
        if fitting:
            min(fitting, key=lambda members: sum(each.lines for each in members)).append(source)
        else:
            groups.append([source])
    return [sorted(members, key=lambda source: (source.last, source.file)) for members in groups if members]


def main(root: Path, stem: Path, *files: Path) -> None:
    written = []
    for number, members in enumerate(group([Source(file, root) for file in files])):
        path, text = Path(f"{stem}{number}.cpp"), "".join(f'#include "{source.file}"\n' for source in members)
        if not path.exists() or path.read_text(encoding="utf-8") != text:
            path.write_text(text, encoding="utf-8")
        written.append(str(path))
    print(";".join(written), end="")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
