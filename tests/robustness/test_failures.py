"""Whatever befalls a job, it ends, says why, leaves no process, and never reports a pass that it has not earned."""

import contextlib
import json
import os
import re
import resource
import signal
import subprocess

import pytest
from robustness.jobs import Job, wait_until

TINY = {
    "model": {"family": "llama", "dim": 16, "layers": 1, "heads": 4, "kv_heads": 2, "ffn": 24, "vocab": 19},
    "data": {"batch": 12, "sequence": 4},
    "train": {"steps": 1, "accumulation": 1},
    "precisions": ["fp32"],
    "layouts": ["ddp=3"],
}
# Nine runs of a second each: long enough to be disturbed after the first.
LONG = {
    "layouts": ["ddp=2", "fsdp=2", "tp=2"],
    "precisions": ["fp64", "fp32", "bf16"],
    "faults": [{"name": "slow_rank", "ranks": [1], "factor": 1}],
}

everywhere = pytest.mark.parametrize("ranks", [None, 3], ids=["threads", "mpi"])


class Bench:
    """A folder with a scenario, and the report and captures that a job leaves in it."""

    def __init__(self, gradparity, folder):
        self.gradparity, self.folder = gradparity, folder

    def start(self, ranks, *args, scenario=None, **options):
        (self.folder / "scenario.json").write_text(json.dumps({**TINY, **(scenario or {})}))
        command = self.gradparity.command_line("run", "scenario.json", "--json", "report.json", *args, ranks=ranks)
        return Job(command, cwd=self.folder, **options)

    def run(self, code, ranks, *args, **options):
        with self.start(ranks, *args, **options) as job:
            done = job.wait()
        assert done.returncode == code, f"{done.stdout}\n{done.stderr}"
        return done

    def disturb(self, ranks, act, *args):
        """Calls `act(job)` once the first run is over."""
        with self.start(ranks, "--capture", "captures", *args, scenario=LONG) as job:
            wait_until(
                lambda: any(self.folder.glob("captures/fsdp*")) or job.process.poll() is not None, "a run is over"
            )
            act(job)
            return job.wait()

    def report(self):
        return json.loads((self.folder / "report.json").read_text())

    def check_cut_short(self):
        report = self.report()
        assert report["verdict"] == "inconclusive"
        assert (report["runs"][0]["verdict"], report["runs"][-1]["verdict"]) == ("pass", "inconclusive")

    def files(self):
        return {path: path.read_bytes() for path in self.folder.rglob("*") if path.is_file()}


@pytest.fixture
def bench(gradparity, tmp_path):
    return Bench(gradparity, tmp_path)


def fault(name, **limits):
    return {"faults": [{"name": name, **limits}]}


def words(done):
    return " ".join(f"{done.stdout} {done.stderr}".split())


@everywhere
@pytest.mark.parametrize("name", ["skipped_collective", "wrong_collective_size"])
def test_a_mismatch_names_the_odd_rank_and_every_ranks_calls(bench, ranks, name):
    scenario = {**fault(name, ranks=[1]), "layouts": ["ddp=3", "fsdp=3"]}
    # A mismatch is proven, so the time-out plays no part.
    done = bench.run(1, ranks, "--timeout", 3600, scenario=scenario)
    for run in bench.report()["runs"]:
        (finding,) = run["findings"]
        assert (finding["cause"], finding["rank"]) == ("collective_mismatch", 1)
        states = [note for note in finding["notes"] if "; last " in note]
        assert [state.partition(":")[0] for state in states] == ["rank 1", "ranks 0, 2"]
        assert "pending all_reduce(sum) of 3 fp32" in states[1]
    assert "collective_mismatch" in done.stdout


@everywhere
@pytest.mark.parametrize(
    ("name", "error"), [("rank_throws", "thrown by the fault"), ("rank_out_of_memory", "memory")], ids=["throw", "oom"]
)
def test_a_rank_that_throws_ends_its_run_alone(bench, ranks, name, error):
    done = bench.run(3, ranks, scenario={**fault(name, ranks=[2]), "layouts": ["ddp=3", "fsdp=3"]})
    for run in bench.report()["runs"]:
        assert run["verdict"] == "inconclusive"
        assert re.match(f"rank 2 failed: .*{error}", run["reason"])
    assert "rank 2 failed" in words(done)
    assert "frame #" not in words(done)


@everywhere
def test_a_slow_rank_is_no_mismatch(bench, ranks):
    scenario = fault("slow_rank", ranks=[1], factor=2.5)
    bench.run(0, ranks, scenario=scenario)
    done = bench.run(3, ranks, "--timeout", 1, scenario=scenario)
    assert "rank 1 made no call for 1 s" in words(done)
    assert "collective_mismatch" not in words(done)


@everywhere
def test_a_rank_that_never_returns_is_named(bench, ranks):
    bench.run(3, ranks, "--timeout", 1, scenario=fault("slow_rank", ranks=[2], factor=3600))
    assert bench.report()["runs"][0]["reason"].startswith("rank 2 made no call")


@pytest.mark.parametrize("rank", [0, 1])
def test_a_killed_rank_ends_the_job_with_no_pass(bench, rank):
    done = bench.disturb(3, lambda job: os.kill(job.pid_of(rank), signal.SIGKILL), "--timeout", 3600)
    assert done.returncode != 0
    assert not (bench.folder / "report.json").exists() or bench.report()["verdict"] == "inconclusive"


@pytest.mark.parametrize("rank", [0, 1, 2], ids=["leader", "worker", "spare"])
def test_a_frozen_rank_is_named(bench, rank):
    done = bench.disturb(3, lambda job: os.kill(job.pid_of(rank), signal.SIGSTOP), "--timeout", 4)
    assert done.returncode == 3, words(done)
    assert f"rank {rank} did not respond" in words(done)
    # A frozen leader can write only in the moment between the launcher's waking it and killing it.
    if rank != 0 or (bench.folder / "report.json").exists():
        bench.check_cut_short()


@everywhere
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM], ids=["int", "term"])
def test_an_interrupted_job_reports_its_finished_runs(bench, ranks, number):
    done = bench.disturb(ranks, lambda job: job.process.send_signal(number))
    assert done.returncode == 3 if ranks is None else done.returncode != 0
    bench.check_cut_short()


@everywhere
def test_a_job_that_is_killed_outright_has_written_its_finished_runs(bench, ranks):
    def kill(job):
        for pid in job.pids():
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)

    assert bench.disturb(ranks, kill).returncode == -signal.SIGKILL
    report = bench.report()
    assert (report["verdict"], report["runs"][0]["verdict"]) == ("inconclusive", "pass")
    assert report["runs"][-1]["reason"] == "it has not run"


def test_a_job_that_is_suspended_whole_carries_on(bench):
    def suspend(job):
        pids = [job.pid_of(rank) for rank in range(3)]
        for pid in pids:
            os.kill(pid, signal.SIGSTOP)
        with pytest.raises(subprocess.TimeoutExpired):
            job.process.wait(5)
        for pid in pids:
            os.kill(pid, signal.SIGCONT)
        wait_until(lambda: any(bench.folder.glob("captures/tp*")) or job.process.poll() is not None, "it runs on")
        job.process.terminate()

    bench.disturb(3, suspend, "--timeout", 4)
    assert [run["verdict"] for run in bench.report()["runs"] if run["precision"] == "fp64"][:2] == ["pass", "pass"]


def test_a_hang_up_is_ignored_under_nohup(bench):
    with bench.start(
        None,
        "--capture",
        "captures",
        scenario=fault("slow_rank", factor=1),
        preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_IGN),
    ) as job:
        wait_until(lambda: any(bench.folder.glob("captures/reference*")) or job.process.poll() is not None, "it runs")
        job.process.send_signal(signal.SIGHUP)
        assert job.wait().returncode == 0


@pytest.mark.parametrize("args", [[], ["--capture", "captures"]], ids=["report", "captures"])
def test_a_full_disk_leaves_the_earlier_files_whole(bench, args):
    bench.run(0, None, *args)
    before = bench.files()
    # Writes fail part-way under a limit on file size, as they do on a full disk.
    done = bench.run(2, None, *args, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (600, 600)))
    assert "File too large" in done.stderr
    assert bench.files() == before


@everywhere
def test_a_full_device_is_one_clear_error_and_the_other_reports_are_written(bench, ranks):
    done = bench.run(2, ranks, "--junit", "/dev/full")
    assert done.stderr.count("No space left on device") == 1
    assert bench.report()["verdict"] == "pass"


def test_a_closed_pipe_is_a_clear_error_and_the_report_is_written(bench):
    reader, writer = os.pipe()
    os.close(reader)
    done = bench.run(2, None, stdout=writer)
    os.close(writer)
    assert "closed the pipe" in done.stderr
    assert bench.report()["verdict"] == "pass"


@everywhere
def test_a_scenario_too_large_is_refused_before_it_is_allocated(bench, ranks):
    done = bench.run(2, ranks, scenario={"model": {**TINY["model"], "dim": 65536, "ffn": 65536, "layers": 64}})
    assert len(re.findall(r"needs about [\d.]+ [TP]iB of memory.*; shrink", done.stderr)) == 1
    assert not (bench.folder / "report.json").exists()


def test_a_limit_on_memory_counts(bench):
    scenario = {"model": {**TINY["model"], "dim": 2048, "ffn": 4096, "layers": 1}}
    done = bench.run(
        2, None, scenario=scenario, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_AS, (2 << 30,) * 2)
    )
    assert "ulimit -v" in done.stderr


def test_under_mpirun_only_the_leader_needs_the_output_folder(bench, gradparity):
    """Each process works in a folder of its own, as on nodes that share no file system."""
    for rank in range(3):
        (bench.folder / str(rank)).mkdir()
        (bench.folder / str(rank) / "scenario.json").write_text(json.dumps(TINY))
    *launcher, program = gradparity.command_line(ranks=3)
    script = 'cd "$OMPI_COMM_WORLD_RANK" && exec "$0" run scenario.json --json report.json --capture captures'
    with Job([*launcher, "sh", "-c", script, program], cwd=bench.folder) as job:
        done = job.wait()
    assert done.returncode == 0, words(done)
    assert len(list(bench.folder.glob("0/captures/ddp*/*"))) == 3
    assert [path.name for path in bench.folder.glob("[12]/*")] == ["scenario.json"] * 2


@pytest.mark.parametrize("ranks", [None, 2], ids=["alone", "mpi"])
@pytest.mark.parametrize("flag", [["--backend", "nccl"], ["--device", "cuda"]], ids=["nccl", "cuda"])
def test_without_a_gpu_nothing_falls_back_to_the_cpu(bench, ranks, flag):
    done = bench.run(3, ranks, *flag, "--layout", "single", env={**os.environ, "CUDA_VISIBLE_DEVICES": ""})
    assert len(re.findall("^gradparity: .*(driver|GPU|CUDA)", done.stderr, re.MULTILINE)) == 1
    assert not (bench.folder / "report.json").exists()
