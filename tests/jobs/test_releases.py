"""A job of each kind under another release of PyTorch, which scripts/releases installs."""

import os
import subprocess
import sys

import pytest
from checking import Checked, torchrun

PYTHON = os.environ.get("GRADPARITY_OTHER_PYTHON")
other_release = pytest.mark.skipif(not PYTHON, reason="scripts/releases runs these")
ALL = "data forward loss backward balance gradients update"


@other_release
@pytest.mark.parametrize("switches", ["--dropout --noise", "--tp"])
def test_a_correct_job_passes(tmp_path, switches):
    Checked(tmp_path, torchrun(f"switches.py {switches}", 2, PYTHON)).passes(ALL)


@other_release
def test_fsdp_passes_unless_the_release_has_a_fault_of_its_own(tmp_path):
    checked = Checked(tmp_path, torchrun("switches.py --fsdp --bf16", 2, PYTHON))
    if subprocess.check_output([PYTHON, "-c", "import torch; print(torch.__version__)"]).startswith(b"2.8."):
        assert checked.fails("wrong_scale")["factor"] == pytest.approx(2)  # gloo's reduce-scatter sums for AVG
    else:
        checked.passes(ALL)


@other_release
@pytest.mark.parametrize(("what", "cause"), [("unfreeze", "missing_sync"), ("fsdp local_clip", "wrong_clip_norm")])
def test_a_late_fault_is_named(tmp_path, what, cause):
    Checked(tmp_path, torchrun(f"long_run.py {what}", 2, PYTHON), verb="watch").fails(cause)


@other_release
def test_a_job_that_imports_the_pipeline_schedules_is_recorded(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import torch.distributed.pipelining")
    Checked(tmp_path, torchrun("switches.py", 2, PYTHON), "--no-reference", PYTHONPATH=str(tmp_path)).passes("balance")


@other_release
@pytest.mark.parametrize("script", ["hf_trainer.py", "hf_tp.py"])
def test_transformers_passes(tmp_path, script):
    Checked(tmp_path, torchrun(script, 2, PYTHON), "--sketch").passes("data balance gradients update")


@pytest.mark.skipif(not os.environ.get("GRADPARITY_HAS_TORCHTITAN"), reason="scripts/releases runs these")
@pytest.mark.parametrize(
    ("verb", "switches"), [("check", "--bf16"), ("check", "--bf16 --whole_loss"), ("check", "--tp"), ("watch", "")]
)
def test_torchtitan_passes(tmp_path, verb, switches):
    checked = Checked(tmp_path, torchrun(f"titan_newest.py {switches}", 2, PYTHON), verb=verb)
    checked.passes("balance clipping" if verb == "watch" else "data forward loss balance gradients clipping update")


@pytest.mark.basic
@pytest.mark.parametrize("verb", ["check", "watch"])
def test_an_older_pytorch_is_refused_by_name(tmp_path, verb):
    code = "import torch; torch.__version__ = '2.7.1+cpu'; torch.optim.SGD([torch.ones(1, requires_grad=True)])"
    Checked(tmp_path, [sys.executable, "-c", code], verb=verb).has_no_verdict("PyTorch 2.7.1+cpu is too old")
