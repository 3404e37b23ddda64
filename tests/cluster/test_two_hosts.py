"""Jobs across two hosts: under torchrun --nnodes, under a real Slurm, and under mpirun."""

import json
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from hosts import ADDRESSES, LINK, Hosts, slurm

ROOT = Path(__file__).parents[2]
PROGRAM = os.environ["GRADPARITY_PROGRAM"]
SCRIPTS = ROOT / "tests" / "jobs" / "scripts"
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--nnodes", "2", "--nproc-per-node", "1"]
STATIC = ["--master-addr", ADDRESSES[0], "--master-port", "29500"]
ELASTIC = ["--rdzv-backend", "c10d", "--rdzv-endpoint", f"{ADDRESSES[0]}:29400"]
SRUN = ["srun", "--nodes", "2", "--ntasks-per-node", "1"]


@pytest.fixture(scope="module")
def hosts():
    if not shutil.which("ip") or subprocess.run(["unshare", "--net", "true"], capture_output=True).returncode:
        pytest.skip("network namespaces need root and iproute2")
    with Hosts().made() as made:
        yield made


@pytest.fixture(scope="module")
def cluster(hosts, tmp_path_factory):
    if not shutil.which("slurmd"):
        pytest.skip("Slurm is not installed")
    with slurm(hosts, tmp_path_factory.mktemp("slurm")) as variables:
        yield variables


def run_all(folder, lines, **variables):
    """Returns their exit codes, and all that they printed."""
    variables = os.environ | {"GLOO_SOCKET_IFNAME": LINK, "OMP_NUM_THREADS": "1"} | variables
    with (folder / "log").open("w+") as log:
        started = [subprocess.Popen(line, cwd=folder, env=variables, stdout=log, stderr=log) for line in lines]
        try:
            codes = [process.wait(300) for process in started]
        finally:
            for process in started:
                process.terminate()
    return codes, (folder / "log").read_text()


def run_in(folder):
    return json.loads((folder / "report.json").read_text())["runs"][0]


@pytest.mark.parametrize(
    ("verb", "script", "code"),
    [("check", "switches.py --fsdp --dropout", 0), ("watch", "long_run.py unfreeze", 1)],
)
def test_each_node_starts_its_own_share_and_all_exit_with_the_verdict(tmp_path, hosts, verb, script, code):
    name, *arguments = script.split()
    lines = [
        [*hosts.on(node), PROGRAM, verb, "--json", "report.json", "--", *TORCHRUN, *STATIC, f"--node-rank={node}"]
        for node in (1, 0)
    ]
    codes, said = run_all(tmp_path, [[*line, SCRIPTS / name, *arguments] for line in lines])
    assert codes == [code, code] and said.count("another node leads") == (verb == "check"), said
    assert len(run_in(tmp_path)["places"]) == 2 and (code or "gradients" in run_in(tmp_path)["checked"])


@pytest.mark.parametrize("is_outside", [True, False])
def test_check_under_srun_has_a_reference_and_leaves_no_file_and_no_task(tmp_path, hosts, cluster, is_outside):
    check = [PROGRAM, "check", "--json", "report.json", "--"]
    job = [*TORCHRUN, *ELASTIC, SCRIPTS / "long_run.py"]
    line = [*hosts.on(0), *(check + SRUN if is_outside else SRUN + check), *job]
    codes, said = run_all(tmp_path, [line], **cluster)
    assert codes == [0] and "gradients" in run_in(tmp_path)["checked"] and len(run_in(tmp_path)["places"]) == 2, said
    assert sorted(os.listdir(tmp_path)) == ["gradparity-check", "log", "report.json"]
    assert run_all(tmp_path, [[*hosts.on(0), "squeue", "-h", "-t", "running"]], **cluster) == ([0], "")


def test_record_under_srun_makes_one_capture(tmp_path, hosts, cluster):
    record = [PROGRAM, "record", "--out", "capture", "--", *TORCHRUN, *ELASTIC, SCRIPTS / "switches.py"]
    codes, said = run_all(tmp_path, [[*hosts.on(0), *SRUN, "--wait=0", *record]], **cluster)
    assert codes == [0] and run_all(tmp_path, [[PROGRAM, "inspect", "capture"]])[0] == [0], said


@pytest.mark.parametrize(("fault", "code"), [([], 0), (["--fault", "double_all_reduce"], 1)])
def test_the_engine_runs_under_mpirun_on_both(tmp_path, hosts, fault, code):
    """The agent stands in for ssh."""
    agent = tmp_path / "agent"
    agent.write_text(f'#!/bin/sh\nshift\nexec {shlex.join(hosts.on(1))} sh -c "$*"\n')
    agent.chmod(0o755)
    mpirun = [Path(sys.executable).with_name("mpirun"), "--allow-run-as-root", "--host", ",".join(ADDRESSES)]
    mpirun += ["--prtemca", "plm_ssh_agent", agent, "--mca", "btl", "self,tcp", "--bind-to", "none"]
    scenario = [ROOT / "scenarios" / "quickstart.json", "--layout", "ddp=2", "--precision", "fp32", *fault]
    codes, said = run_all(tmp_path, [[*hosts.on(0), *mpirun, PROGRAM, "run", *scenario, "--json", "report.json"]])
    assert codes == [code] and json.loads((tmp_path / "report.json").read_text())["backend"] == "mpi", said
