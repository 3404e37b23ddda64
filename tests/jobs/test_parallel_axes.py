"""Pipeline, context and expert parallelism in users' own jobs."""

import os
import shlex
import subprocess
from pathlib import Path

import gradparity
import pytest
from checking import Checked, environment, framework_variables, torchrun

FOLDER = Path(os.environ.get("GRADPARITY_FRAMEWORKS", ""))
pytestmark = pytest.mark.skipif(not FOLDER.name, reason="scripts/test --frameworks runs these")
PYTHON = FOLDER / "bin" / "python"
ALL = "data forward loss backward balance gradients update"


def check(folder, script, flags="", bug="", ranks=2):
    """What follows a | is the layout, which the reference does without."""
    model, _, layout = script.partition("|")
    reference = ["--reference", shlex.join(torchrun(model, 1, PYTHON))] if layout else []
    command = torchrun(f"{model} {layout}", ranks, PYTHON)
    return Checked(folder, command, *flags.split(), *reference, BUG=bug, **framework_variables(FOLDER, script))


def run(folder, script, ranks):
    own = framework_variables(FOLDER, "")
    own["PYTHONPATH"] += os.pathsep + str(Path(gradparity.__file__).parents[1])
    done = subprocess.run(
        torchrun(script, ranks, PYTHON), cwd=folder, env=environment(**own), capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(
    ("script", "flags", "ranks", "roles"),
    [
        ("pipeline.py GPipe --dropout 0.2", "", 2, "pipeline"),
        ("pipeline.py 1F1B --tied", "--sketch", 2, "pipeline"),
        ("pipeline.py Interleaved1F1B --fsdp", "", 4, "pipeline data"),
        ("pipeline.py ZBVZeroBubble --dropout 0.2", "", 2, "pipeline"),
        ("pipeline_by_hand.py", "--role dp=pipeline", 2, "pipeline"),
        ("megatron_gpt.py --layers 4 --tied | --pp 2 --laps 2", "--sketch", 2, "pipeline"),
        ("context.py zigzag cp --dropout 0.2", "", 2, "context"),
        ("context.py contiguous dp --ids", "--sketch", 2, "context"),
        ("megatron_gpt.py --experts 4 --bf16 | --ep 4 --tp 2 --sp", "", 4, "data+ tensor+"),
        ("titan_train.py qwen3 | --parallelism.expert_parallel_degree 2", "--sketch", 4, "data data+"),
    ],
)
def test_a_correct_job_passes_and_its_axes_are_understood(tmp_path, script, flags, ranks, roles):
    mesh = check(tmp_path, script, flags, ranks=ranks).passes(ALL).run["mesh"]
    assert [axis["role"] + "+" * axis.get("experts", False) for axis in mesh] == roles.split()


def test_a_finding_names_its_stage(tmp_path):
    finding = check(tmp_path, "pipeline.py InterleavedZeroBubble", "--no-reference", "stage_scaled").fails(
        "wrong_scale"
    )
    assert finding["pipeline_stage"] == 1 and finding["factor"] == pytest.approx(3)


def test_a_tie_that_is_never_summed_names_the_pipeline(tmp_path):
    finding = check(tmp_path, "pipeline.py 1F1B --tied", "--no-reference", "tie_not_summed").fails("missing_sync")
    assert (finding["axis"], finding["tensors"]) == ("pp", ["grad/embed.weight"])


def test_torchtitan_never_divides_a_pipeline_by_its_tokens(tmp_path):
    finding = check(tmp_path, "titan_train.py llama3 | --parallelism.pipeline_parallel_degree 2").fails("wrong_scale")
    assert finding["factor"] == 128 and "the factor is the number of tokens" in finding["notes"]


@pytest.mark.parametrize(
    ("bug", "cause"), [("no_offset", "forward_divergence"), ("keys_detached", "backward_divergence")]
)
def test_a_fault_of_context_parallelism_is_found(tmp_path, bug, cause):
    check(tmp_path, "context.py zigzag cp --ids", bug=bug).fails(cause)


def test_a_fault_in_the_experts_names_their_axis(tmp_path):
    finding = check(tmp_path, "megatron_gpt.py --experts 4 | --ep 2", bug="experts_summed").fails("wrong_scale")
    assert finding["axis"] == "ep" and any(".local_experts.3." in key for key in finding["tensors"])


@pytest.mark.parametrize(
    ("script", "bug", "why"),
    [
        ("pipeline.py 1F1B", "renumbered", "have the names of another stage's"),
        ("context.py zigzag seq", "", "--role AXIS=context"),
    ],
)
def test_an_axis_that_is_not_understood_gets_no_verdict(tmp_path, script, bug, why):
    check(tmp_path, script, bug=bug).has_no_verdict(why)


def test_routing_is_replayed_also_when_a_layer_is_recomputed(tmp_path):
    assert "candidate's choice of experts" in check(tmp_path, "mixtral.py tp --checkpointing").passes(ALL).notes


def test_an_auxiliary_loss_over_each_rank_passes_with_a_note(tmp_path):
    assert "taken over each rank's own batch" in check(tmp_path, "mixtral.py fsdp", "--sketch").passes(ALL).notes


def test_padded_rows_keep_their_own_routing_in_the_auxiliary_loss(tmp_path):
    check(tmp_path, "mixtral_trainer.py right").passes(ALL)


def test_padding_that_adds_a_term_to_the_reference_gets_no_verdict(tmp_path):
    check(tmp_path, "mixtral_trainer.py left").has_no_verdict("padding on the left")


def test_experts_that_are_dealt_out_by_hand(tmp_path):
    script, flags = "experts_by_hand.py", "--role dp=expert"
    check(tmp_path, script, flags).passes("data loss gradients update")
    assert check(tmp_path, script, flags, "own_load").fails("buffer_divergence")["tensors"] == ["updated_buffer/bias"]
    check(tmp_path, script, flags, "renumbered").has_no_verdict("each expert its name in the whole model")


def test_a_stage_that_never_steps_is_named_and_not_waited_for(tmp_path):
    check(tmp_path, "pipeline.py 1F1B", bug="stage_never_steps").has_no_verdict("rank 1 has not updated its weights")


def test_the_stage_whose_rate_is_not_the_references_is_blamed(tmp_path):
    assert check(tmp_path, "pipeline.py 1F1B", bug="stage_rate").fails("wrong_update")["pipeline_stage"] == 1


def test_a_flip_far_from_a_tie_is_a_finding(tmp_path):
    finding = check(tmp_path, "mixtral.py tp", bug="expert_masked").fails("routing_mismatch")
    assert (finding["module"], finding["experts"][1]) == ("model.layers.0.mlp.gate", 0)


def test_a_replay_leaves_a_router_the_power_of_any_other_tensor(tmp_path):
    run(tmp_path, "mixtral.py tp --replay .", 2)
    report = gradparity.diff(tmp_path / "reference", tmp_path / "job", truth=tmp_path / "truth")
    assert report.passed and report.runs[0].power.weakest < 0.15, report


@pytest.mark.parametrize("script", ["pipeline.py Interleaved1F1B", "context.py zigzag cp"])
def test_a_loop_that_records_itself_matches_one_process(tmp_path, script):
    for ranks in (1, 2):
        run(tmp_path, f"{script} --record {ranks}", ranks)
    report = gradparity.diff(tmp_path / "1", tmp_path / "2")
    assert report.passed and {"data", "forward", "backward", "update"} <= set(report.runs[0].checked), report
