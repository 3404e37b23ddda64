"""Runs every function in a module's CASES on gloo ranks: python launch.py MODULE RANKS FOLDER

The ranks are forked after the imports, which take far longer than the cases.
"""

import datetime
import importlib
import json
import os
import subprocess
import sys
import traceback
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
ENVIRONMENT = {
    "PYTHONPATH": os.pathsep.join([str(ROOT / "python"), str(ROOT / "examples" / "recorder")]),
    "OMP_NUM_THREADS": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "CUDA_VISIBLE_DEVICES": "",
}


def python(*args, **environment):
    return subprocess.run(
        [sys.executable, *args], env=os.environ | ENVIRONMENT | environment, capture_output=True, text=True
    )


def launch(module, ranks, folder):
    """Returns a function from a case's name to what it returned on each rank."""
    command = [sys.executable, __file__, module, str(ranks), str(folder)]
    done = subprocess.run(command, env=os.environ | ENVIRONMENT, capture_output=True, text=True, timeout=900)

    def results(name):
        paths = [folder / f"{name}.{rank}.json" for rank in range(ranks)]
        assert all(path.exists() for path in paths), done.stderr[-6000:]
        outcomes = [json.loads(path.read_text()) for path in paths]
        errors = [outcome["error"] for outcome in outcomes if "error" in outcome]
        assert not errors, errors[0]
        return [outcome["result"] for outcome in outcomes]

    return results


def run_cases(rank, cases, ranks, folder):
    import torch.distributed as dist

    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(ranks), LOCAL_WORLD_SIZE=str(ranks))
    timeout = datetime.timedelta(seconds=120)
    dist.init_process_group("gloo", f"file://{folder}/store", timeout, ranks, rank)
    for name, case in cases.items():
        try:
            outcome = {"result": case(folder / name)}
        except Exception:
            outcome = {"error": traceback.format_exc()}
        (folder / f"{name}.{rank}.json").write_text(json.dumps(outcome))


if __name__ == "__main__":
    import torch.multiprocessing

    for module in ("gradparity.recording", "torch._inductor.compile_fx"):
        importlib.import_module(module)
    table, world = importlib.import_module(sys.argv[1]).CASES, int(sys.argv[2])
    torch.multiprocessing.start_processes(run_cases, (table, world, Path(sys.argv[3])), world, start_method="fork")
