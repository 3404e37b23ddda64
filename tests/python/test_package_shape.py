"""The core names no framework, importing costs nothing, and released paths still import."""

import importlib
import re

import gradparity
import pytest
from launch import ROOT, python

PACKAGE = ROOT / "python" / "gradparity"
FRAMEWORKS = r"ddp|fsdp|dataparallel|dtensor|_dynamo|_compiled_call|checkpoint_?wrapper|zero-?[1-3]|zeroredundancy"
FRAMEWORKS += r"|accelerate\b|transformers|num_items|megatron|main_grad|deepspeed|cuda|cudnn"
# A replay is itself a plain PyTorch loop, and so calls these.
WATCHED = r"gradscaler|clip_grad|register_optimizer"
RELEASED = {
    "batch": "Item Batch",
    "clipping": "Clip describe_clips HandClip",
    "errors": "GradparityError InputError RecordingError say",
    "files": "FORMAT LENGTH_BYTES KINDS STORED_DTYPES PRECISIONS file_name list_files read_header new_run_id "
    "claim_folder",
    "hooks": "Hooks",
    "judge": "PathLike ParityError diff assert_parity",
    "layout": "Spans Split Block length take chunk Layout declared_layout",
    "ledger": "Ledger",
    "losses": "check_scalar scalar Losses",
    "mesh": "MeshOption Axis Mesh find_mesh",
    "modules": "Named walk join fsdp2_groups layout_dependent accelerate_precision",
    "operators": "Observer eager Watch",
    "optimizers": "unwrap_optimizers held_tensors among describe_optimizer state_of",
    "options": "Patterns Options",
    "parameters": "Placement Parameter FlatParameter ask find_parameters are_hidden find_buffers",
    "precision": "DTYPES check_precision Precision casts_buffers",
    "program": "find_program main",
    "reader": "RankFile read_steps keys_of assemble",
    "recording": "Recording record",
    "replaying": "LossFunction OptimizerFactory Replay replay",
    "report": "Verdict Finding TensorResult Power Run Report parse_report",
    "rows": "named_inputs named_tensors join_rows shared_rows traced_layout gradient_layout",
    "session": "Session backward_root",
    "step": "Step is_pending",
    "tensors": "UnreadableError Part local_of part_of spec_layout as_real on_host byte_range",
    "writer": "StepFile",
}


@pytest.mark.parametrize("package", ["capture", "judge", "model", "recording", "replaying"])
def test_the_core_names_no_framework(package):
    banned = FRAMEWORKS + ("" if package == "replaying" else f"|{WATCHED}")
    banned += r"|adapters\.(?!interface|registry)\w"
    paths = list((PACKAGE / package).glob("*.py"))
    assert paths
    assert [(path.name, word) for path in paths for word in re.findall(banned, path.read_text().lower())] == []


def test_a_recording_imports_no_third_party_framework(tmp_path):
    code = """if True:
        import sys, gradparity, torch
        model = torch.nn.Linear(2, 1)
        with gradparity.record(sys.argv[1], model):
            model(torch.ones(1, 2)).sum().backward()
        print([*{"accelerate", "transformers", "gradparity.adapters.accelerate"} & set(sys.modules)])
    """
    done = python("-c", code, tmp_path)
    assert done.stdout == "[]\n", done.stderr


def test_the_released_paths_of_the_judge_need_no_pytorch():
    code = """if True:
        import sys, gradparity
        assert gradparity.report.Report is gradparity.Report
        from gradparity.judge import diff
        from gradparity.program import main
        import gradparity.errors, gradparity.layout
        sys.exit("torch" in sys.modules)
    """
    done = python("-c", code)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("name", RELEASED)
def test_a_released_module_has_its_names_and_shadows_no_function(name):
    assert set(RELEASED[name].split()) <= set(vars(importlib.import_module(f"gradparity.{name}")))
    assert callable(gradparity.record) and callable(gradparity.replay)


def test_no_module_could_shadow_a_public_name():
    assert not {path.stem for path in PACKAGE.iterdir()} & set(gradparity.__all__)
