"""Keeps the flat module paths of the first release importable, such as `gradparity.report`."""

import sys
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType

# For each such module, where its names are now. `old=new` is a name that has changed.
MOVED = {
    "batch": {"recording.batch": "Batch Item"},
    "clipping": {"recording.clipping": "Clip HandClip describe_clips"},
    "files": {
        "capture.files": "FORMAT KINDS LENGTH_BYTES claim_folder file_name list_files new_run_id read_header",
        "capture.precision": "PRECISIONS STORED_DTYPES",
    },
    "hooks": {"recording.hooks": "Hooks"},
    "layout": {"capture.layout": "Block Layout Spans Split chunk declared_layout length take"},
    "ledger": {"recording.ledger": "Ledger"},
    "losses": {"recording.losses": "Losses check_scalar scalar"},
    "mesh": {"model.mesh": "Axis Mesh MeshOption find_mesh _factorise _Group=Group"},
    "modules": {
        "model.modules": "Named join layout_dependent walk",
        "adapters.accelerate": "accelerate_precision",
        "adapters.fsdp2": "fsdp2_groups",
    },
    "operators": {"recording.operators": "Observer Watch eager"},
    "optimizers": {"model.optimizers": "among describe_optimizer held_tensors state_of unwrap_optimizers"},
    "options": {"recording.options": "Options", "capture.patterns": "Patterns"},
    "parameters": {
        "model.parameters": "Parameter Placement are_hidden ask find_buffers find_parameters",
        "adapters.fsdp1": "FlatParameter",
    },
    "precision": {"capture.precision": "DTYPES check_precision", "recording.precision": "Precision casts_buffers"},
    "program": {"judge.program": "find_program main"},
    "reader": {"capture.reader": "RankFile assemble keys_of read_steps"},
    "report": {"judge.report": "Finding Power Report Run TensorResult Verdict parse_report"},
    "rows": {
        "recording.rows": "gradient_layout join_rows named_inputs named_tensors shared_rows",
        "model.tensors": "traced_layout",
    },
    "session": {"recording.session": "Session", "recording.losses": "backward_root"},
    "step": {"recording.step": "Step", "model.tensors": "is_pending"},
    "tensors": {
        "model.tensors": "Part UnreadableError as_real byte_range local_of on_host part_of",
        "adapters.dtensor": "spec_layout",
    },
    "writer": {"capture.writer": "StepFile"},
}


class _Forwarder(MetaPathFinder, Loader):
    """Makes such a module when it is first imported."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        package, _, module = name.partition(".")
        return ModuleSpec(name, self) if package == __package__ and module in MOVED else None

    def exec_module(self, module: ModuleType) -> None:
        for home, names in MOVED[module.__name__.partition(".")[2]].items():
            source = import_module(f".{home}", __package__)
            for old, _, new in (name.partition("=") for name in names.split()):
                setattr(module, old, getattr(source, new or old))


def install() -> None:
    sys.meta_path.append(_Forwarder())
