"""However a job is launched, it shards what it says it does, or it gives no verdict."""

import json
import re

import pytest

SCENARIO = {
    "model": {"family": "llama", "dim": 16, "layers": 1, "heads": 4, "ffn": 22, "vocab": 19},
    "data": {"sequence": 4},
    "train": {"steps": 1},
    "precisions": ["fp32"],
}


@pytest.fixture
def launch(gradparity, tmp_path, monkeypatch):
    """Runs a command in a folder whose s.json names no layouts."""

    def run(*arguments, code, ranks=None, variables="", **fields):
        (tmp_path / "s.json").write_text(json.dumps(SCENARIO | fields))
        for variable in variables.split():
            monkeypatch.setenv(*variable.split("="))
        return gradparity(*arguments, code=code, ranks=ranks, cwd=tmp_path)

    return run


def layouts_of(done):
    return " ".join(run["layout"] for run in json.loads(done.stdout)["runs"])


@pytest.mark.parametrize(
    ("ranks", "fields", "layouts"),
    [
        (2, {}, "single ddp=2 fsdp=2 tp=2 tp=2,sp"),
        (3, {}, "single ddp=3 fsdp=3 tp=2 tp=2,sp"),
        (5, {}, "single ddp=5 fsdp=5 ddp=2,fsdp=2 tp=4 tp=4,sp fsdp=2,tp=2,sp"),
        (6, {}, "single ddp=6 fsdp=6 ddp=2,fsdp=3 tp=4 tp=4,sp fsdp=3,tp=2,sp"),
        (3, {"data": {"batch": 8, "sequence": 4}}, "single ddp=2 fsdp=2 tp=2 tp=2,sp"),
        (None, {"data": {"batch": 6}, "model": {"family": "llama", "heads": 1}}, "single ddp=3 fsdp=3"),
    ],
)
def test_the_default_layouts_fit_the_processes(launch, ranks, fields, layouts):
    assert layouts_of(launch("run", "s.json", "--json", "-", code=0, ranks=ranks, **fields)) == layouts


def test_bisect_and_selftest_shard_on_two_processes(launch):
    done = launch("bisect", "s.json", "--fault", "missing_sync", "--json", "-", code=1, ranks=2)
    assert json.loads(done.stdout)["bisection"]["smallest"]["layouts"] == ["ddp=2"]
    done = launch("selftest", "--fault", "mean_of_means", "--fault", "double_all_reduce", code=0, ranks=2)
    assert not re.search(r"\b0 of", done.stdout)


@pytest.mark.parametrize("command", [["run", "s.json"], ["bisect", "s.json"], ["selftest"]], ids=lambda words: words[0])
class TestEveryCommand:
    def test_one_process_does_not_pass_on_single_alone(self, launch, command):
        assert "use mpirun -n 4" in launch(*command, code=2, ranks=1).stderr
        assert "use mpirun -n 4" in launch(*command, "--backend", "mpi", code=2).stderr

    @pytest.mark.parametrize(
        "variables",
        [
            "PMI_SIZE=4",
            "PMI_SIZE=4 PMI_RANK=0",
            "PMI_SIZE=4 PMI_RANK=2",
            "OMPI_COMM_WORLD_SIZE=4 OMPI_COMM_WORLD_RANK=1",
            "SLURM_STEP_NUM_TASKS=4 SLURM_PROCID=0",
            "SLURM_STEP_NUM_TASKS=4 SLURM_PROCID=3",
        ],
    )
    def test_a_launcher_that_mpi_does_not_follow_is_refused(self, launch, command, variables):
        done = launch(*command, code=2, variables=variables)
        assert variables.split()[0] in done.stderr and "srun --mpi=pmix" in done.stderr
        assert not done.stdout

    def test_a_failed_mpi_init_is_no_verdict(self, launch, command):
        assert "MPI could not start" in launch(*command, code=3, ranks=2, variables="OMPI_MCA_pml=cm").stderr


@pytest.mark.parametrize("ranks", [None, 2])
def test_where_nothing_sharded_fits_only_asking_for_single_passes(launch, ranks):
    fields = {"model": {"family": "llama", "heads": 1}, "data": {"batch": 2}}
    assert "make data.batch a multiple of" in launch("run", "s.json", code=2, ranks=ranks, **fields).stderr
    launch("run", "s.json", "--layout", "single", code=0, ranks=1, **fields)


def test_a_task_that_mpi_left_alone_does_not_pass_without_running(launch):
    launch("run", "s.json", "--backend", "threads", code=2, variables="PMI_SIZE=4 PMI_RANK=2")


@pytest.mark.parametrize(
    ("variables", "ranks", "flags"),
    [
        ("SLURM_NTASKS=4 SLURM_PROCID=0", None, []),  # a batch script
        ("SLURM_STEP_NUM_TASKS=1 SLURM_PROCID=0", None, []),
        ("SLURM_STEP_NUM_TASKS=3 SLURM_PROCID=1", 2, []),  # mpirun, whose daemons srun started
        ("SLURM_STEP_NUM_TASKS=3 SLURM_PROCID=1", None, ["--backend", "threads"]),
    ],
)
def test_slurms_variables_alone_refuse_nothing(launch, variables, ranks, flags):
    assert "fsdp" in layouts_of(
        launch("run", "s.json", "--json", "-", *flags, code=0, ranks=ranks, variables=variables)
    )


@pytest.mark.parametrize("variables", ["OMPI_MCA_pml=cm", "OMPI_MCA_btl=absent", "OMPI_MCA_coll=absent"])
@pytest.mark.parametrize(("ranks", "backend"), [(None, "mpi"), (2, "mpi"), (2, "threads")])
def test_a_failed_mpi_init_marks_no_commit_as_bad(launch, variables, ranks, backend):
    command = ["run", "s.json", "--layout", "single", "--backend", backend]
    for flags, code in (([], 3), (["--git-bisect"], 125)):
        assert "MPI could not start" in launch(*command, *flags, code=code, ranks=ranks, variables=variables).stderr
