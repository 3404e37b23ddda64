"""The package's modules form layers, and importing it costs nothing."""

import ast
import graphlib
import sys

import gradparity
from launch import ROOT, python

PACKAGE = ROOT / "python" / "gradparity"
# Each imports only from those before it.
LAYERS = """errors releases patching program registry judge capture model routing recording pins audits single_device
    replaying launching watching adapters"""


def imports_of(path):
    """Wherever they stand, under TYPE_CHECKING too: the package's own files, and the names of other packages."""
    own, others = set(), set()
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            others |= {alias.name.partition(".")[0] for alias in node.names}
        elif isinstance(node, ast.ImportFrom) and not node.level:
            others.add(node.module.partition(".")[0])
        elif isinstance(node, ast.ImportFrom):
            base = path.parents[node.level - 1].joinpath(*(node.module or "").split("."))
            for alias in node.names:
                places = [base / f"{alias.name}.py", base.with_suffix(".py"), base / "__init__.py"]
                own.add(next(place for place in places if place.exists()))
    return own, others


IMPORTS = {path: imports_of(path) for path in PACKAGE.rglob("*.py")}


def layer_of(path):
    return path.relative_to(PACKAGE).parts[0].removesuffix(".py")


def test_no_import_points_up_or_closes_a_circle():
    order = [*LAYERS.split(), "tokens", "startup", "__init__", "__main__"]
    pairs = [(path, used) for path, (own, _) in IMPORTS.items() for used in own]
    assert [pair for pair in pairs if order.index(layer_of(pair[0])) < order.index(layer_of(pair[1]))] == []
    graphlib.TopologicalSorter({path: own for path, (own, _) in IMPORTS.items()}).prepare()


def test_only_adapters_import_a_framework():
    allowed = {*sys.stdlib_module_names, "torch"}
    found = {path: others - allowed for path, (_, others) in IMPORTS.items()}
    assert {
        path: names for path, names in found.items() if names and layer_of(path) not in ("adapters", "tokens")
    } == {}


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


def test_the_judge_and_the_launcher_s_start_need_no_pytorch():
    ask = "sys.exit('torch' in sys.modules)"
    done = python("-c", "import sys, gradparity.judge, gradparity.launching.boot, gradparity.watching.boot; " + ask)
    assert done.returncode == 0, done.stderr


def test_no_module_could_shadow_a_public_name():
    assert not {path.stem for path in PACKAGE.iterdir()} & set(gradparity.__all__)
