"""An output never replaces an input, or a capture that another program wrote."""

import json
import shutil
from pathlib import Path

import pytest

SCENARIO = {
    "model": {"family": "llama", "dim": 16, "layers": 1, "heads": 4, "ffn": 22, "vocab": 19},
    "train": {"steps": 1},
    "precisions": [{"name": "own", "compute": "bf16"}],
    "layouts": ["tp=2,sp"],
}
RECORDED = Path(__file__).parents[1] / "capture" / "format1" / "single"
FILE = "step0.rank0.safetensors"
ROLES = ("reference", "candidate", "truth", "repeat")
DIFF = ["diff", "reference", "candidate", "--truth", "truth", "--repeat", "repeat"]
VARY = ["bisect", "--vary", "a=0,1", "--reference", "reference", "--truth", "truth"]


@pytest.fixture(scope="module")
def prepared(gradparity, tmp_path_factory):
    folder = tmp_path_factory.mktemp("outputs")
    (folder / "s.json").write_text(json.dumps(SCENARIO))
    gradparity("run", "s.json", "--capture", "kept", "--json", "report.json", cwd=folder, code=0)
    for role, name in zip(ROLES, ("reference-own", "tp=2,sp-own", "truth", "reference-own"), strict=True):
        shutil.copytree(folder / "kept" / name, folder / role)
    return folder


@pytest.fixture
def folder(prepared, tmp_path):
    return shutil.copytree(prepared, tmp_path / "work")


@pytest.fixture
def refused(gradparity, folder):
    """Checks that the command exits 2 and changes no file, and returns its message."""

    def files():
        return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}

    def run(*arguments, **options):
        before = files()
        done = gradparity(*arguments, cwd=folder, code=2, **options)
        assert files() == before
        return done.stderr

    return run


def aliases(folder, name):
    (folder / "soft").symlink_to(name)
    (folder / "hard").hardlink_to(folder / name)
    (folder / "here").symlink_to(".")
    return [name, "soft", "hard", f"here/kept/../{name}"]


@pytest.mark.parametrize(
    ("command", "name", "flags"),
    [
        ("run", "s.json", ["--json", "--junit", "--markdown", "--html"]),
        ("run", "report.json", ["--json"] * 4),
        ("bisect", "s.json", ["--out", "--html", "--out", "--json"]),
        ("report", "report.json", ["--json", "--junit", "--markdown", "--html"]),
    ],
)
def test_the_file_that_is_read_stays(refused, folder, command, name, flags):
    for flag, alias in zip(flags, aliases(folder, name), strict=True):
        assert f"{flag} {alias}: this would overwrite" in refused(command, name, flag, alias)


def test_under_mpirun_it_is_refused_once(refused):
    assert refused("run", "s.json", "--html", "s.json", ranks=2).count("overwrite the scenario") == 1


@pytest.mark.parametrize("role", ROLES)
def test_a_capture_that_is_read_stays(refused, folder, role):
    for alias in aliases(folder, f"{role}/{FILE}"):
        assert "would overwrite" in refused(*DIFF, "--json", alias)
    if role in ("reference", "truth"):
        assert f"a file of the {role}" in refused(*VARY, "--out", "hard", "--", "true", "{a}")


@pytest.mark.parametrize("name", [f"kept/truth/{FILE}", "reference/step1.rank0.safetensors"])
def test_no_report_is_named_like_a_captures_file(refused, name):
    assert "choose another name" in refused("report", "report.json", "--html", name)


@pytest.mark.parametrize("word", ["config1", "--config=config1", "config{a}"])
def test_a_file_that_the_varied_command_names_stays(refused, folder, word):
    (folder / "config1").write_text("mine")
    assert "the command names" in refused(*VARY, "--out", "config1", "--", "true", "{a}", word)


@pytest.mark.parametrize(("root", "name"), [("kept", "kept/truth/r.json"), ("kept", "link/r.json"), ("new", "new")])
def test_no_report_goes_where_a_capture_will(refused, folder, root, name):
    (folder / "link").symlink_to("kept/tp=2,sp-own")
    assert "this is where the capture" in refused("run", "s.json", "--capture", root, "--json", name)


@pytest.mark.parametrize("name", ["truth", "reference-own", "tp=2,sp-own"])
def test_another_programs_capture_stays(refused, folder, name):
    shutil.rmtree(folder / "kept" / name)
    shutil.copytree(RECORDED, folder / "kept" / name)
    assert f"move kept/{name} away" in refused("run", "s.json", "--capture", "kept")


@pytest.mark.parametrize("edit", [(b"single fp64 seed 0", b"0123456789abcdef01"), (b"gradparity", b"gradp4rity")])
def test_one_foreign_file_protects_its_folder(refused, folder, edit):
    ours = (folder / "kept/truth" / FILE).read_bytes()
    (folder / "kept/truth/step1.rank0.safetensors").write_bytes(ours.replace(*edit))
    assert "step1.rank0" in refused("run", "s.json", "--capture", "kept")


def test_own_captures_and_reports_are_replaced_and_reports_keep_their_mode(gradparity, folder):
    for name, command in {"kept/r": ["run", "s.json", "--seed", "7", "--capture", "kept"], "truth/r": DIFF[:5]}.items():
        (folder / name).write_text("old")
        (folder / name).chmod(0o640)
        gradparity(*command, "--json", name, cwd=folder, code=0)
        assert json.loads((folder / name).read_text())["verdict"] == "pass"
        assert (folder / name).stat().st_mode & 0o777 == 0o640
    assert b"seed 7" in (folder / "kept/truth" / FILE).read_bytes()
