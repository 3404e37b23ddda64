"""The engine under pipeline, context and expert parallelism."""

import json
from pathlib import Path

import jsonschema
import pytest

ROOT = Path(__file__).parents[2]
SCHEMA = json.loads((ROOT / "reports" / "report.schema.json").read_text())
AXES = ROOT / "scenarios" / "axes.json"
MODEL = {"family": "llama", "dim": 16, "layers": 3, "ffn": 12, "vocab": 31, "experts": 4, "tied": True}
EVERY_STAGE = [
    "structure",
    "state",
    "data",
    "forward",
    "loss",
    "backward",
    "balance",
    "gradients",
    "clipping",
    "update",
]


@pytest.fixture
def scenario(tmp_path):
    def write(layouts, model=(), **fields):
        path = tmp_path / "scenario.json"
        usual = {"model": MODEL | dict(model), "data": {"sequence": 12}, "precisions": ["fp64"], "layouts": layouts}
        path.write_text(json.dumps(usual | fields))
        return path

    return write


def report_of(gradparity, *arguments, **options):
    report = json.loads(gradparity(*arguments, "--json", "-", **options).stdout)
    jsonschema.validate(report, SCHEMA)
    return report


@pytest.mark.parametrize("flags", [[], ["--sketch"]])
def test_all_axes_together_pass_in_each_precision(gradparity, flags):
    layout = "pp=2,fsdp=2,cp=2,tp=2,sp,ep=2"
    runs = report_of(gradparity, "run", AXES, "--layout", layout, *flags, code=0)["runs"]
    assert [(run["layout"], run["precision"], run["checked"]) for run in runs] == [
        (layout, precision, EVERY_STAGE) for precision in ("fp64", "fp32", "bf16")
    ]
    assert len(runs[0]["places"]) == 16


@pytest.mark.parametrize(("schedule", "attention"), [("1f1b", "gathered"), ("gpipe", "ring")])
def test_each_axis_passes_under_mpirun(gradparity, scenario, schedule, attention):
    path = scenario(
        ["pp=3", "cp=3", "ddp=2,ep=2", "pp=2,cp=2", "fsdp=4,ep=2"],
        sharding={"schedule": schedule, "attention": attention},
        precisions=["fp64", "bf16"],
    )
    assert report_of(gradparity, "run", path, ranks=4, code=0)["backend"] == "mpi"


@pytest.mark.parametrize(
    ("layout", "fields"),
    [
        ("ddp=2,fsdp=2,ep=4", {}),
        ("pp=3,fsdp=2,tp=2", {"sharding": {"fsdp": "flat"}, "train": {"accumulation": 4, "optimizer": "adam_mini"}}),
        ("pp=2,cp=2,tp=2,sp", {"model": {"dropout": 0.2}, "train": {"recompute": True}}),
        ("ddp=2,cp=2,ep=2", {"model": {"dropout": 0.2, "float8": True}, "sharding": {"attention": "ring"}}),
        ("ddp=2,tp=2,ep=2", {"model": {"float8": True}}),
        (
            "pp=2,ddp=2,ep=2",
            {"train": {"freeze": ["embed", "*.attn*", "*_norm", "*.router", "*.experts.0", "*.experts.1"]}},
        ),
    ],
)
def test_the_axes_compose_with_the_other_features(gradparity, scenario, layout, fields):
    gradparity("run", scenario([layout], **fields), code=0)


@pytest.mark.parametrize(("schedule", "order"), [("gpipe", "f0 f1 f2 b0 b1 b2"), ("1f1b", "f0 f1 b0 f2 b1 b2")])
def test_the_first_stage_takes_its_passes_in_the_order_of_the_schedule(gradparity, scenario, tmp_path, schedule, order):
    path = scenario(["pp=2,tp=2"], sharding={"schedule": schedule}, train={"accumulation": 3, "steps": 1})
    gradparity("run", path, "--capture", tmp_path / "kept", code=0)
    data = (tmp_path / "kept" / "pp=2,tp=2-fp64" / "step0.rank0.safetensors").read_bytes()
    header = json.loads(json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])["__metadata__"]["gradparity"])
    sums = [
        call for call in header["collectives"] if call["axes"] == ["tp"] and call["phase"] in ("forward", "backward")
    ]
    assert list(dict.fromkeys(f"{call['phase'][0]}{call['microbatch']}" for call in sums)) == order.split()


@pytest.mark.parametrize(
    ("layout", "words"),
    [
        ("pp=4", "model.layers: 3 cannot be split among the 4 pp ranks"),
        ("cp=4", "data.sequence: 12 cannot be split into two chunks for each of the 4 cp ranks"),
        ("ddp=3,ep=3", "model.experts: 4 cannot be split among the 3 ep ranks"),
        ("fsdp=3,ep=2", "ep=2 does not divide its 3 data ranks"),
        ("cp=6,tp=4,sp", "data.sequence / cp: 2 cannot be split among the 4 tp ranks"),
    ],
)
def test_a_layout_that_cannot_work_is_refused_with_the_size(gradparity, scenario, layout, words):
    assert words in " ".join(gradparity("run", scenario([layout]), code=2).stderr.split())


@pytest.mark.parametrize(
    ("fault", "layout", "fields"),
    [
        ("never_divided_by_tokens", "pp=2", {"cause": "wrong_scale", "note": "the factor is the number of tokens"}),
        ("last_stage_divided_again", "pp=3", {"cause": "wrong_scale", "pipeline_stage": 2}),
        ("stage_clip_norm", "pp=2,tp=2", {"cause": "wrong_clip_norm", "axis": "pp"}),
        ("tied_weight_twice_in_norm", "pp=3,tp=2", {"cause": "wrong_clip_norm", "axis": "pp"}),
        ("norm_omits_experts", "fsdp=4,ep=2", {"cause": "wrong_clip_norm", "axis": "ep"}),
        ("unreceived_send", "pp=2", {"cause": "collective_mismatch"}),
        ("context_not_reduced", "ddp=2,cp=2", {"cause": "missing_sync", "axis": "cp"}),
        ("experts_wrongly_divided", "fsdp=4,ep=2", {"cause": "wrong_scale", "axis": "ep", "factor": 2}),
        ("routed_to_local_experts", "ddp=2,ep=2", {"cause": "routing_mismatch", "module": "layers.0.mlp.router"}),
    ],
)
def test_a_finding_says_where_the_fault_is(gradparity, scenario, fault, layout, fields):
    finding = report_of(gradparity, "run", scenario([layout], faults=[fault]), code=1)["runs"][0]["findings"][0]
    finding["note"] = next(iter(finding["notes"]), None)
    assert {name: finding.get(name) for name in fields} == fields


def test_a_router_in_bf16_has_the_power_of_any_other_tensor(gradparity):
    (run,) = report_of(gradparity, "run", AXES, "--layout", "tp=2", "--precision", "bf16", code=0)["runs"]
    assert any("within rounding of a tie" in note for note in run["notes"])
    assert run["power"]["weakest"] < 0.3


def test_bisect_finds_the_axis_that_a_fault_needs(gradparity, scenario, tmp_path):
    path = scenario(["pp=2,fsdp=2,cp=2,ep=2"], faults=["norm_omits_experts"])
    found = report_of(gradparity, "bisect", path, "--out", tmp_path / "out.json", code=1)["bisection"]
    assert {"pp", "cp"} <= set(found["irrelevant"]) and found["after"]["ranks"] == 2
    gradparity("run", tmp_path / "out.json", "--expect", code=0)


@pytest.mark.parametrize("layout", ["ddp=2,tp=2,sp,ep=2", "pp=2,cp=2,tp=2,sp"])
def test_a_kept_capture_is_known_as_the_engines_own_and_replaced(gradparity, tmp_path, layout):
    for _ in range(2):
        gradparity("run", AXES, "--layout", layout, "--precision", "fp32", "--capture", tmp_path, code=0)
