"""The commands that the manual shows work as shown, and its links lead somewhere."""

import re
import shlex
import shutil
import sys
from pathlib import Path

import pytest
from jobs.checking import Checked, torchrun

ROOT = Path(__file__).resolve().parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
COMMAND = re.compile(r"^(?:    )?(?:\$ )?(?:mpirun --oversubscribe -n (\d+) )?(?:scripts/|build/bin/)?gradparity (.*)$")
# These stand for the reader's own files, which tests/python, tests/jobs and tests/bisect make for the same commands.
READERS_OWN = re.compile(r"captures/|train\.py|--vary|--git-bisect")
# These need a download. tests/run has the same commands on a cache of its own, and scripts/bench on the real models.
HUB = re.compile(r"Qwen/|openai-community/")


def commands_in(page):
    """Each command of the page's code blocks, with the lines of output that are shown under it."""
    found, fenced = [], False
    for line in page.read_text().replace("\\\n", " ").splitlines():
        fenced ^= line.startswith("```")
        command = COMMAND.match(line) if fenced or line.startswith("    ") else None
        if command:
            found.append((command[1], command[2], [] if "$ " in line[:6] else None))
        elif found and found[-1][2] is not None and fenced and not line.startswith("```"):
            found[-1][2].append(line)
        elif line.startswith("```") and found:
            found.append((None, "", None))  # the output ends with its block
    return [item for item in found if item[1] and not READERS_OWN.search(item[1]) and not HUB.search(item[1])]


def without_figures(text):
    """Errors differ in their last digits from one processor to another."""
    return re.sub(r"[\d.]+(e-?\d+|%)", "N", " ".join(text.split()))


@pytest.mark.parametrize("page", [page for page in PAGES if commands_in(page)], ids=lambda page: page.name)
def test_the_commands_run(gradparity, page, tmp_path):
    (tmp_path / "scenarios").symlink_to(ROOT / "scenarios")
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    for ranks, command, shown in commands_in(page):
        # The tests stay on loopback, where --standalone would listen on every address.
        typed = re.sub(r"\bpython(?= examples)", sys.executable, command)
        typed = re.sub("torchrun --standalone", lambda _: shlex.join(torchrun("any")[:-3]), typed)
        done = gradparity(*shlex.split(typed, comments=True), ranks=ranks, cwd=tmp_path)
        meant_to_fail = re.search(r"--fault|broken|^bisect|smallest|finetune", command) and not re.search(
            "--expect|^selftest", command
        )
        assert done.returncode == (1 if meant_to_fail else 0), f"{command}\n{done.stdout}{done.stderr}"
        if page.name == "README.md" and shown:
            start, cut, _ = "\n".join(shown).partition("\n...")
            said = without_figures(done.stdout)
            assert said.startswith(without_figures(start)) if cut else said == without_figures(start)


def test_the_front_pages_example_passes_once_it_is_fixed(tmp_path):
    checked = Checked(tmp_path, [*torchrun("any")[:-1], ROOT / "examples" / "finetune.py", "--fixed"])
    assert "step 2 took the ranks' rows as one batch" in checked.passes("gradients update").notes


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md", ROOT / "CONTRIBUTING.md"], ids=lambda page: page.name)
def test_the_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)$", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings]


def test_the_front_page_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"docs/{page.name}" not in PAGES[0].read_text()] == []


def test_every_reason_for_no_verdict_is_documented():
    names = re.search(r"GRADPARITY_ENUM\(Reason,(.*?)\)", (ROOT / "harness/diagnose/names.h").read_text(), re.DOTALL)[1]
    page = (ROOT / "docs/reports.md").read_text()
    assert [name for name in re.findall(r"\w+", names) if f"`{name}`" not in page] == []
