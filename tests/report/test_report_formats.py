"""`gradparity report` on reports written by hand: each format, hostile text and damaged files."""

import json
import os
import pty
import re
import subprocess
from pathlib import Path
from xml.etree import ElementTree

import jsonschema
import pytest
import report_samples as samples

HERE = Path(__file__).parent
SCHEMA = json.loads((HERE.parents[1] / "reports" / "report.schema.json").read_text())
STORED = json.loads((HERE / "format1.json").read_text())  # has every field of format 1
CONTROLS = re.compile("[\x00-\x09\x0b-\x1f\x7f]")


@pytest.fixture
def convert(gradparity, tmp_path):
    def run(report, *flags):
        path = tmp_path / "in.json"
        path.write_text(json.dumps(report))
        return gradparity("report", path, *flags, code=["pass", "fail", None, "inconclusive"].index(report["verdict"]))

    return lambda report, format=None, *flags: run(report, *([f"--{format}", "-"] if format else []), *flags).stdout


def closed(schema):
    """The schema, refusing every field that it does not describe."""
    if not isinstance(schema, dict):
        return schema
    extra = {"additionalProperties": False} if "properties" in schema else {}
    return {key: closed(value) for key, value in schema.items()} | extra


def with_warnings(report):
    """The first reports had no such field."""
    return report | {"runs": [{"warnings": []} | run for run in report["runs"]]}


@pytest.mark.parametrize("format", [None, "json", "junit", "markdown", "html"])
@pytest.mark.parametrize("fails", [False, True])
def test_a_warning_stands_in_every_format(convert, format, fails):
    run = samples.run(fails=fails) | {"warnings": ["the ranks share their masks"]}
    assert "the ranks share their masks" in convert(STORED | {"verdict": run["verdict"], "runs": [run]}, format)


@pytest.mark.parametrize("report", [STORED, samples.sweep(), samples.hostile(samples.sweep())])
def test_json_keeps_everything_and_follows_the_schema(convert, report):
    written = json.loads(convert(report, "json"), parse_constant=pytest.fail)
    assert written == with_warnings(report)
    jsonschema.validate(written, closed(SCHEMA))


def test_the_required_fields_are_enough(convert):
    finding = {"cause": "wrong_scale", "step": 0, "tensors": ["grad/w"], "message": "twice as large"}
    report = samples.report({"layout": "ddp=2", "precision": "fp32", "verdict": "fail", "findings": [finding]})
    for format in (None, "json", "junit", "markdown", "html"):
        assert "twice as large" in convert({key: report[key] for key in SCHEMA["required"]}, format)


def test_terminal_folds_layers_and_runs(convert):
    text = convert(samples.sweep())
    assert text.count("missing_sync: 4 gradients were never summed over axis tp") == 1
    assert "  at    step 0, layers.*.attn.{q,k}_norm.weight\n" in text
    assert "tp=4,sp in fp64, fp32 and bf16" in text
    assert "9 of 21 runs failed" in text


def test_a_pass_states_its_power_and_what_it_left_out(convert):
    run = samples.run() | {"bounds": "dtype", "overrides": [{"pattern": "grad/head*", "matched": 2}]}
    for format in (None, "junit", "markdown", "html"):
        text = " ".join(convert(samples.report(run), format, "--verbose").replace("\\", "").split())
        for claim in ("8.0e-3 in scale", "backward unchecked", "compute dtype", "grad/head* (2 keys) is left out"):
            assert claim in text, format


ROUTINE = ["it recorded steps 0 to 2, as whole tensors", "the reference was given the job's weights and batches"]


@pytest.mark.parametrize("count", [1, 21])
def test_a_pass_opens_with_its_sensitivity_and_fits_six_lines(convert, count):
    run = samples.run() | {"bounds": "dtype", "notes": ROUTINE, "differences": ["kernels: only the job has one"]}
    report = samples.report(*[run] * count)
    lines = convert(report).splitlines()
    assert lines[0] == "PASS  would have caught a gradient error of 1.0e-1 (2.0e-1 in the weakest tensor)"
    assert len(lines) <= 6 and lines[-1] == "  note  backward unchecked; --verbose says why"
    verbose = convert(report, None, "--verbose")
    assert verbose.startswith(lines[0]) and all(text in verbose for text in [*ROUTINE, "no module's gradients"])


def test_a_short_pass_hides_nothing_that_limits_it(convert):
    limits = {"notes": ["a note of a later release"], "warnings": ["the ranks share their masks"]}
    other = samples.run() | {"checked": ["gradients"], "unchecked": [{"stage": "update", "reason": "it never steps"}]}
    other["power"]["overall"] = 0.15
    run = samples.run() | limits | {"overrides": [{"pattern": "grad/head*", "matched": 2}]}
    first, *rest = convert(samples.report(run, other)).splitlines()
    assert "1.5e-1" in first and first.endswith("; 1 warning")
    assert rest[1:3] == ["  ok    gradients", "  warn  the ranks share their masks"]
    for text in ("a note of a later release", "(2 keys) is left out", "backward and update unchecked"):
        assert text in "\n".join(rest)


def test_a_weaker_pass_says_so_in_its_first_line(convert):
    assert convert(samples.report(samples.run() | {"bounds": "balance"})).startswith("PASS  with no reference, ")
    run = {key: value for key, value in samples.run().items() if key != "power"}
    assert "an error in them could pass" in convert(samples.report(run)).splitlines()[0]


def test_a_failure_opens_with_its_finding_and_a_sweep_with_its_count(convert):
    run = samples.run(fails=True) | {"differences": ["kernels: only the job has one"], "notes": ROUTINE}
    text = convert(samples.report(run))
    assert text.startswith("FAIL  fsdp=2,tp=2  bf16  missing_sync: ")
    assert "only the job has one" in text and ROUTINE[0] not in text
    assert convert(samples.sweep()).startswith("FAIL  sample: 9 of 21 runs failed")


def test_no_verdict_opens_with_its_reason_and_the_next_step(convert):
    why = {"verdict": "inconclusive", "reason": "the job hung", "reason_code": "timed_out"}
    run = samples.run() | why | {"protection": "private_view", "notes": ROUTINE, "warnings": ["odd"]}
    lines = convert(samples.report(run) | {"verdict": "inconclusive"}).splitlines()
    assert lines[0].startswith("NO VERDICT") and lines[0].endswith("the job hung")
    assert lines[1:3] == ["  help  if it is only slow, raise `check --timeout`", "  warn  odd"]
    assert convert(samples.report(samples.run()) | {"verdict": "inconclusive"}).startswith("NO VERDICT")


@pytest.mark.parametrize(
    ("job", "title"),
    [
        ('torchrun --nproc-per-node 2 "$HOME"/work/train.py --config big.py', "train.py"),
        ("python -m torch.distributed.run --nproc-per-node 2 -m lab.train --lr 1", "lab.train"),
        ("sh -c 'cd lab && ./go.sh'", "go.sh"),
        ("tune run " + "x" * 80, "tune run " + "x" * 36 + "..."),
    ],
)
def test_the_title_is_the_script_and_not_the_whole_command(convert, job, title):
    report = samples.report(samples.run()) | {"name": job, "command": f"gradparity check -- {job}"}
    assert f"<title>PASS {title} | gradparity</title>" in convert(report, "html")
    assert json.loads(convert(report, "json"))["name"] == job


def test_terminal_fits_and_cannot_be_steered(convert):
    report = samples.hostile(samples.sweep())
    report["runs"][-1]["findings"][0]["tensors"] = ["grad/" + "x" * 500]
    text = convert(report)
    assert max(map(len, text.splitlines())) <= 100
    assert not CONTROLS.search(text)
    assert text.count("x") > 500


@pytest.mark.parametrize(("no_color", "coloured"), [("", True), ("1", False)])
def test_colour_needs_a_terminal_and_consent(gradparity, no_color, coloured):
    ours, theirs = pty.openpty()
    environment = os.environ | {"NO_COLOR": no_color, "TERM": "xterm"}
    subprocess.run(gradparity.command_line("report", HERE / "format1.json"), stdout=theirs, env=environment)
    shown = os.read(ours, 4096)
    os.close(ours)
    os.close(theirs)
    assert b"FAIL" in shown
    assert (b"\x1b[" in shown) == coloured


def test_redirected_output_of_mpirun_has_no_colour(gradparity, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("NO_COLOR", raising=False)
    done = gradparity("report", HERE / "format1.json", ranks=1, code=1)
    assert done.stdout == gradparity("report", HERE / "format1.json").stdout
    assert "FAIL" in done.stdout and "\x1b" not in done.stdout + done.stderr


@pytest.mark.parametrize("format", [None, "json", "junit", "markdown", "html"])
def test_no_format_holds_a_bidirectional_control(convert, format):
    report = samples.hostile(STORED, text=samples.BIDI)
    report["versions"][samples.BIDI] = "1"
    text = convert(report, format)
    assert not set(text) & set(samples.BIDI)
    if format == "json":
        assert json.loads(text) == with_warnings(report)
    else:
        assert r"\xe2\x80\xae" in text.replace("\\\\", "\\")


def test_junit_has_times_and_only_attributes_that_its_schema_allows(convert):
    report = samples.report(samples.run(), samples.run(fails=True), samples.run())
    report["runs"][2] |= {"verdict": "inconclusive", "refused": True, "reason": "it needs tp"}
    root = ElementTree.fromstring(convert(report, "junit"))
    totals = {"tests": "3", "failures": "1", "errors": "0", "time": "0"}
    assert root.attrib == {"name": "gradparity", **totals}
    assert root[0].attrib == {"name": "sample", "skipped": "1", **totals}
    assert [case.get("time") for case in root.iter("testcase")] == ["0"] * 3


def test_junit_has_a_case_for_each_run(convert):
    report = samples.hostile(samples.sweep())
    report["runs"][0] |= {"verdict": "inconclusive", "reason": "rank 1 died"}
    report["runs"][1] |= {"verdict": "inconclusive", "refused": True, "reason": samples.HOSTILE}
    suite = ElementTree.fromstring(convert(report, "junit"))[0]
    assert [suite.get(count) for count in ("tests", "failures", "errors", "skipped")] == ["21", "9", "1", "1"]
    kinds = [case[0].tag for case in suite.iter("testcase")]
    assert kinds == ["error", "skipped"] + ["system-out"] * 10 + ["failure"] * 9
    assert suite.find("testcase/skipped").get("message").startswith(samples.HOSTILE.split("\x1b")[0])


def test_junit_of_an_interrupted_sweep_is_not_green(convert):
    suite = ElementTree.fromstring(convert(samples.report(samples.run()) | {"verdict": "inconclusive"}, "junit"))
    assert suite.get("errors") == "1"


def test_markdown_keeps_text_as_text(convert):
    text = convert(samples.hostile(samples.sweep()), "markdown")
    assert not CONTROLS.search(text)
    assert re.findall("<[^>]*>", text) == ["<pre>", "</pre>"]
    unescaped = re.sub(r"\\.|<pre>.*</pre>", "", text)
    assert not re.search(r"[`\[\]]|\*f\*|^# g", unescaped, re.MULTILINE)
    assert {line.count("|") for line in unescaped.splitlines() if line.startswith("|")} == {5}


def test_markdown_fits_an_issue(convert):
    runs = [samples.run(f"tp={size}", fails=True, layers=1) for size in range(600)]
    for run in runs:
        run["findings"][0]["axis"] = run["layout"]
    text = convert(samples.report(*runs), "markdown")
    assert len(text) < 65536
    assert "more in the JSON report" in text


def damaged(change):
    report = json.loads(json.dumps(STORED))
    change(report)
    return json.dumps(report)


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("", "malformed JSON"),
        (json.dumps(STORED)[:900], "line 1, column"),
        ("[]", "not a report"),
        ('{"format": 1, "model": {}}', "a scenario"),
        ('{"format": 2, "verdict": "other"}', "format 2 is newer"),
        (damaged(lambda report: report.pop("runs")), "runs: missing"),
        (damaged(lambda report: report.update(verdict="pass")), "verdict: says pass"),
        (damaged(lambda report: report["runs"][0].update(verdict="pass")), "runs[0].verdict: says pass"),
        (damaged(lambda report: report["runs"][0]["tensors"][1].update(error="x")), "runs[0].tensors[1].error"),
    ],
    ids=lambda value: value if len(value) < 40 else "text",
)
def test_a_damaged_report_is_refused_and_replaces_nothing(gradparity, tmp_path, text, reason):
    (tmp_path / "in.json").write_text(text)
    (tmp_path / "out.html").write_text("earlier")
    done = gradparity("report", "in.json", "--html", "out.html", code=2, cwd=tmp_path)
    assert "in.json" in done.stderr and reason in done.stderr
    assert (tmp_path / "out.html").read_text() == "earlier"


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        (["--json", "-", "--html", "-"], "both write to standard output"),
        (["--json", "a", "--html", "./a"], "both write to a"),
        (["--json", "a", "--html", "missing/b"], "create its folder"),
        (["--html", "in.json"], "would overwrite"),
    ],
)
def test_outputs_are_checked_before_any_is_written(gradparity, tmp_path, flags, reason):
    (tmp_path / "in.json").write_text(json.dumps(STORED))
    assert reason in gradparity("report", "in.json", *flags, code=2, cwd=tmp_path).stderr
    assert os.listdir(tmp_path) == ["in.json"]


def test_one_failed_output_does_not_lose_the_others(gradparity, tmp_path):
    reader, writer = os.pipe()
    os.close(reader)
    command = gradparity.command_line("report", HERE / "format1.json", "--json", "/dev/full", "--html", tmp_path / "p")
    done = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE, text=True)
    os.close(writer)
    assert done.returncode == 2
    assert "No space left" in done.stderr and "closed the pipe" in done.stderr
    assert (tmp_path / "p").read_text().endswith("</html>\n")
