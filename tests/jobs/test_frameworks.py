"""`gradparity check` on unedited scripts of the real frameworks."""

import os
import shlex
import subprocess
import tempfile
from pathlib import Path

import gradparity
import pytest
from checking import Checked, environment, framework_variables, torchrun
from isolation.ways import WAYS, fill, in_both_ways, state_of

FOLDER = Path(os.environ.get("GRADPARITY_FRAMEWORKS", ""))
pytestmark = pytest.mark.skipif(not FOLDER.name, reason="scripts/test --frameworks runs these")
PYTHON = FOLDER / "bin" / "python"
ALL = "data forward loss backward balance gradients update"


def check(folder, script, flags, bug=""):
    """What follows a | is the layout, which the reference does without."""
    model, _, layout = script.partition("|")
    flags = flags.split()
    if layout and "--no-reference" not in flags:
        flags += ["--reference", shlex.join(torchrun(model, 1, PYTHON))]
    command = torchrun(f"{model} {layout}", 4 if script.startswith("titan") else 2, PYTHON)
    return Checked(folder, command, *flags, BUG=bug, **framework_variables(FOLDER, script))


@pytest.mark.parametrize(
    ("script", "flags"),
    [
        ("hf_trainer.py", "--sketch"),
        ("hf_tp.py", "--sketch"),
        ("trl_lora.py", ""),
        ("trl_dpo.py", ""),
        ("trl_grpo.py", ""),
        ("trl_sft.py", "--sketch"),
        ("lightning_fit.py fsdp2", ""),
        ("flux_fsdp2.py", "--sketch"),
        ("resnet_ddp.py", "--sketch"),
        ("deepspeed_zero.py 0 bf16", ""),
        ("deepspeed_zero.py 1 fp32", "--sketch"),
        ("deepspeed_zero.py 3 bf16", "--sketch"),
        ("megatron_gpt.py | --tp 2 --sp", "--sketch"),
        ("megatron_gpt.py --bf16 | --distributed-optimizer", "--sketch"),
        ("titan_train.py llama3 | --parallelism.tensor_parallel_degree 2", "--sketch"),
        ("tune_recipe.py", "--sketch"),
        ("torchao_float8.py", ""),
    ],
)
def test_a_correct_job_passes_and_leaves_nothing_behind(tmp_path, script, flags):
    check(tmp_path, script, flags).passes(ALL)
    assert [path.name for path in tmp_path.iterdir()] == ["gradparity-check"]


@pytest.mark.parametrize(
    ("script", "flags", "bug", "cause"),
    [
        ("hf_trainer.py", "", "mean_of_means", "loss_weighting"),
        ("trl_lora.py", "--no-reference", "unwrapped", "missing_sync"),
        ("hf_tp.py", "--no-reference", "local_clip", "wrong_clip_norm"),
        ("lightning_fit.py ddp", "", "no_sampler", "data_mismatch"),
        ("flux_fsdp2.py", "", "local_clip", "wrong_clip_norm"),
        ("deepspeed_zero.py 2 fp32", "", "divided_by_ranks", "wrong_scale"),
        ("megatron_gpt.py | --tp 2 --sp", "", "not_finalized", "missing_sync"),
        ("megatron_gpt.py | --distributed-optimizer", "", "summed", "wrong_scale"),
        ("megatron_gpt.py | --tp 2", "--no-reference", "local_clip", "wrong_clip_norm"),
    ],
)
def test_a_fault_is_named(tmp_path, script, flags, bug, cause):
    check(tmp_path, script, flags, bug).fails(cause)


def with_the_package(folder, command, script=""):
    own = framework_variables(FOLDER, script)
    own["PYTHONPATH"] += os.pathsep + str(Path(gradparity.__file__).parents[1])
    return subprocess.run(command, cwd=folder, env=environment(**own), capture_output=True, text=True)


def test_a_parameter_under_zero_3_is_refused_without_its_engine(tmp_path):
    source = (
        "import deepspeed, gradparity, torch; m = torch.nn.Linear(2, 1); m.bias.ds_id = 0; gradparity.record('c', m)"
    )
    assert "bias is partitioned by DeepSpeed" in with_the_package(tmp_path, [PYTHON, "-c", source]).stderr


def test_megatrons_own_fsdp_is_refused_by_name(tmp_path):
    source = """if True:
        import gradparity, megatron_on_cpu, torch
        import megatron.core.optimizer.optimizer
        from megatron.core.distributed import TorchFullyShardedDataParallel as Sharded
        torch.nn.Module.__init__(model := Sharded.__new__(Sharded))
        model.module = torch.nn.Linear(2, 1)
        gradparity.record("c", model)
    """
    done = with_the_package(tmp_path, [PYTHON, "-c", source], "megatron")
    assert "TorchFullyShardedDataParallel is not supported" in done.stderr


@pytest.mark.parametrize(
    ("script", "bug"), [("hf_trainer.py", ""), ("deepspeed_zero.py 3 bf16", ""), ("trl_lora.py", "unwrapped")]
)
def test_a_job_is_watched(tmp_path, script, bug):
    checked = Checked(
        tmp_path, torchrun(script, 2, PYTHON), verb="watch", BUG=bug, **framework_variables(FOLDER, script)
    )
    checked.fails("missing_sync") if bug else checked.passes("balance")


@in_both_ways
def test_lightning_saves_over_no_checkpoint(way, tmp_path):
    """It writes into TMPDIR and then moves the file, which between file systems is a copy over the old one."""
    names = ["run/last.ckpt", "run/epoch=0-step=1.ckpt", "run/lightning_logs/version_0/metrics.csv"]
    before, script = state_of(fill(tmp_path, dict.fromkeys(names, "a week of training"))), "lightning_fit.py ddp saves"
    with tempfile.TemporaryDirectory(dir="/dev/shm") as elsewhere:
        variables = framework_variables(FOLDER, script) | {"TMPDIR": elsewhere}
        checked = Checked(tmp_path, torchrun(script, 2, PYTHON), within=WAYS[way], **variables).passes(ALL)
    assert checked.run["protection"] == way and state_of(tmp_path) == before
    assert "the last checkpoint is of step 1" in (tmp_path / "gradparity-check/candidate.log").read_text()


def test_record_may_stand_around_a_fit_that_starts_the_process_group(tmp_path):
    done = with_the_package(tmp_path, torchrun("lightning_recorded.py capture", 2, PYTHON))
    assert done.returncode == 0, done.stderr
    report = gradparity.inspect(tmp_path / "capture")
    assert report.passed and (report.runs[0].layout, report.runs[0].checked) == ("ddp=2", ["balance", "clipping"]), (
        report
    )


@pytest.mark.parametrize("bug", ["", "epsilon"])
def test_megatron_is_compared_with_transformers_by_a_map(tmp_path, bug):
    script, names = "megatron_or_llama.py", Path(__file__).parents[2] / "examples" / "megatron-llama.map.json"
    flags = ["--reference", shlex.join([str(PYTHON), torchrun(script)[-1], "transformers"]), "--map", names]
    checked = Checked(tmp_path, torchrun(script, 2, PYTHON), *flags, BUG=bug, **framework_variables(FOLDER, script))
    if bug:
        assert checked.fails("forward_divergence")["module"] == "decoder.layers.0"
    else:
        checked.passes(ALL)


@pytest.mark.parametrize(
    ("first", "second", "bug"),
    [
        ("hf_trainer.py saves", "hf_trainer.py resumes", ""),
        ("hf_trainer.py saves", "hf_trainer.py resumes", "only_model"),
        ("lightning_fit.py ddp epochs", "lightning_fit.py ddp epochs resumes", ""),
        ("lightning_fit.py ddp epochs", "lightning_fit.py ddp epochs resumes", "max_steps"),
        ("deepspeed_zero.py 2 bf16 saves", "deepspeed_zero.py 2 bf16 resumes", ""),
        ("deepspeed_zero.py 3 fp32 saves", "deepspeed_zero.py 3 fp32 resumes", "only_model"),
    ],
)
def test_a_resume_is_checked(tmp_path, first, second, bug):
    flags = ["--resume", shlex.join(torchrun(second, 2, PYTHON))]
    checked = Checked(tmp_path, torchrun(first, 2, PYTHON), *flags, BUG=bug, **framework_variables(FOLDER, first))
    if bug:
        # With max_steps, this release of Lightning adds a batch to the epoch that it has finished, and steps on it.
        lost = "position in the data" if bug == "max_steps" else "optimizer's state"
        assert lost in checked.fails("not_restored")["message"]
    else:
        checked.passes("state data forward gradients update")


def test_a_reference_with_more_ranks_may_pad_its_rows_less(tmp_path):
    job, reference = (torchrun("hf_trainer.py", ranks, PYTHON) for ranks in (1, 2))
    Checked(tmp_path, job, "--reference", shlex.join(reference), **framework_variables(FOLDER, "hf")).passes(ALL)


def test_two_stages_of_zero_are_compared(tmp_path):
    job, reference = (torchrun(f"deepspeed_zero.py {stage} bf16", 2, PYTHON) for stage in (3, 2))
    checked = Checked(tmp_path, job, "--reference", shlex.join(reference), **framework_variables(FOLDER, "deepspeed"))
    assert "LinearFunctionForZeroStage3" in checked.passes(ALL).run["differences"][0] and "twice" not in checked.notes
