"""Two-rank jobs: the line that a finding names, and correct pairs whose activations differ harmlessly."""

import json
import re
from xml.etree import ElementTree

import gradparity as package
import pair_cases
import pytest
import toy
from launch import launch
from pair_cases import FAULTY_LINE, MICROBATCHES

LINE = f"src/train.py:{FAULTY_LINE}"
SENTENCE = f"{LINE} all-reduces these gradients again"


@pytest.fixture(scope="module")
def captures(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pairs")
    results = launch("pair_cases", pair_cases.WORLD, folder)
    return lambda name: results(name) and folder / name


def shown_in_page(page):
    return re.sub(r"<script.*?</script>", "", page, flags=re.DOTALL)


# What a reader of each format gets, by its flag.
READERS = {
    "": lambda text: text,
    "--json": lambda text: json.loads(text)["runs"][0]["findings"][0]["notes"][0],
    "--html": shown_in_page,
    "--markdown": lambda text: text.replace("\\", ""),
    "--junit": lambda text: ElementTree.fromstring(text).find(".//failure").text,
}


@pytest.mark.parametrize("flag", READERS)
def test_every_format_names_the_line_and_not_the_project_s_folder(gradparity, captures, flag):
    text = gradparity("inspect", captures("summed_again"), "--brief", *([flag, "-"] if flag else []), code=1).stdout
    assert re.search(rf"(?<![\w/]){re.escape(SENTENCE)}", " ".join(READERS[flag](text).split())), text[-3000:]
    assert "summed_again-project" not in text and "syncing.py" not in text


def test_the_finding_and_its_collectives_have_their_own_lines(captures):
    report = package.inspect(captures("summed_again"))
    assert (report.cause, report.findings[0].source) == ("double_reduction", LINE), report
    assert LINE in [call["at"] for call in report.json["runs"][0]["findings"][0]["collectives"]]


def test_each_collective_has_its_phase_and_line(captures):
    calls = toy.read(captures("summed_again")).header["collectives"]
    lines = {call["phase"]: call["at"] for call in calls if call["op"] == "all_reduce"}
    assert lines == {"loss": "src/train.py:4", "backward": "src/train.py:5", "sync": LINE}


def test_a_background_thread_s_collective_is_no_part_of_a_step(captures):
    report = package.inspect(captures("saves_in_the_background"))
    assert report.verdict == "pass", report


def test_a_file_outside_the_working_directory_has_only_its_name(captures):
    assert package.inspect(captures("started_elsewhere")).findings[0].source == f"train.py:{FAULTY_LINE}"


def test_a_change_in_place_is_named_with_its_operator(captures):
    finding = package.inspect(captures("scaled")).findings[0]
    assert (finding.cause, finding.notes[0]) == ("wrong_scale", f"{LINE} changes these gradients in place with mul_")


@pytest.fixture(scope="module")
def divides_loss(tmp_path_factory):
    folder = tmp_path_factory.mktemp("reference")
    pair_cases.accumulate(folder, loss_by=MICROBATCHES, alone=True)
    return folder


def test_dividing_the_gradients_once_is_as_good_as_dividing_the_loss(captures, divides_loss):
    (run,) = package.assert_parity(divides_loss, captures("divides_gradients")).runs
    assert {"forward", "loss", "backward", "gradients", "update"} <= set(run.checked)
    assert any(f"compared at {MICROBATCHES} times the reference's" in note for note in run.notes), run.notes


def test_dividing_neither_still_fails(captures, divides_loss):
    report = package.diff(divides_loss, captures("never_divides"))
    assert (report.cause, report.findings[0].factor) == ("wrong_scale", pytest.approx(MICROBATCHES)), report


def test_a_bf16_policy_passes_against_autocast_with_a_note(captures, tmp_path):
    pair_cases.mixed_precision(tmp_path, alone=True)
    dtypes = [toy.value(toy.read(folder), "activation/blocks.0").dtype for folder in (tmp_path, captures("policy"))]
    assert dtypes[0] != dtypes[1]
    (run,) = package.assert_parity(tmp_path, captures("policy")).runs
    assert {"forward", "backward", "gradients"} <= set(run.checked)
    assert any("with bf16 weights and the reference with fp32" in note for note in run.notes), run.notes
