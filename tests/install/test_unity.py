"""Which sources the wheel's build may compile as one file."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "cmake" / "unity.py"
CALLER = '#include "scale.h"\nnamespace p::a {\ndouble twice() { return scale(2); }\n}\n'


def private(code: str, namespace: str = "p::a") -> str:
    return f"namespace {namespace} {{\nnamespace {{\n{code}\n}}\n}}\n"


def groups(folder: Path, *texts: str) -> list[list[int]]:
    """Each group's sources, as their places among `texts`."""
    (folder / "scale.h").write_text("namespace p::a {\ndouble scale(double x);\n}\n")
    files = [folder / f"{i}.cpp" for i in range(len(texts))]
    for file, text in zip(files, texts, strict=True):
        file.write_text(text)
    written = subprocess.check_output([sys.executable, SCRIPT, folder, folder / "group", *files], text=True)
    found = [re.findall(r'(\d+)\.cpp"', Path(path).read_text()) for path in written.split(";")]
    return sorted(list(map(int, members)) for members in found)


@pytest.mark.parametrize(
    "text",
    [
        private("int scale(int x) { return x; }"),
        private("template <class T = int>\nT scale(T x) { return x; }"),
        private("constexpr int first = 1'000;\nconstexpr int scale{2};"),
        private("struct scale final : Base {};"),
        private("enum Kind { shift = 1, scale };"),
        private("using scale = int;"),
        private("int scale(int x);", "p::inline core"),
        "namespace p::a {\nstatic int scale(int x) { return x; }\n}\n",
        "namespace p::a {\nconstexpr int scale = 2;\n}\n",
    ],
)
@pytest.mark.parametrize("other", [CALLER, '#include "scale.h"\n', private("int scale = 3;")])
def test_a_private_name_stays_away_from_a_file_with_another_of_its_spelling(
    tmp_path: Path, text: str, other: str
) -> None:
    assert groups(tmp_path, text, other) == [[0], [1]]


def test_a_private_name_hides_no_function_of_the_c_library(tmp_path: Path) -> None:
    assert groups(tmp_path, private("void sleep(double s);"), private("void f() { sleep(1); }")) == [[0], [1]]


def test_members_locals_text_and_other_namespaces_keep_no_files_apart(tmp_path: Path) -> None:
    texts = [
        private("int scale(int x);"),
        private('int f(T t) { int scale = t.scale("}", R"(" {)"); return scale; }  // int scale();'),
        private("int scale(int x);", "p::b"),
    ]
    assert groups(tmp_path, *texts) == [[0, 1, 2]]


def test_what_would_reach_later_files_comes_last_in_its_group(tmp_path: Path) -> None:
    assert groups(tmp_path, "#define N 1\n", CALLER) == [[1, 0]]
    assert groups(tmp_path, "#define N 1\n", "using namespace std;\n") == [[0], [1]]


def test_many_lines_are_spread_over_groups_of_like_size(tmp_path: Path) -> None:
    assert groups(tmp_path, *["\n" * 1400] * 4) == [[0, 2], [1, 3]]
