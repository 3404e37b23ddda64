"""A job finds what it wrote, and the real files never change."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from isolation.ways import PYTHON, SCRIPTS, Tried, fill, forbidding, in_both_ways, needs_landlock, state_of

FILES = {"run/last.pt": "old", "run/step_1/weights": "old", "notes": "old"}


def tree_for_random_calls(folder):
    fill(folder, {"a/a/a": "1", "a/a/b": "2", "a/b": "3", "b/a/c": "4", "b/c": "5", "c": "6"})
    (folder / "b/d").symlink_to("../a/a")
    (folder / "a/c").symlink_to("b")
    return folder


@in_both_ways
@pytest.mark.parametrize("seed", range(12))
def test_random_calls_give_what_they_give_on_real_files(way, seed, tmp_path):
    command = [*PYTHON, SCRIPTS / "random_calls.py", str(seed)]
    real, viewed = (tree_for_random_calls(tmp_path / name / "deep/in/here") for name in ("real", "viewed"))
    expected = subprocess.run(command, cwd=real, capture_output=True, text=True, check=True).stdout
    before = state_of(tmp_path / "viewed")
    assert Tried(way, viewed, command, out=tmp_path / "out").output().splitlines() == expected.splitlines()
    assert state_of(tmp_path / "viewed") == before


@in_both_ways
@pytest.mark.parametrize(
    ("script", "output"),
    [
        ("rm -rf run; mkdir run; echo new >run/last.pt; ls -A run; cat run/last.pt", "last.pt new"),
        ("rm -rf ./* ./.[!.]*; ls -A; echo empty", "empty"),
        ("mv run moved; echo er >>moved/last.pt; find moved -type f | sort; cat moved/last.pt",
         "moved/last.pt moved/step_1/weights older"),
        ("sed -i s/old/new/ notes; cp -a notes run/last.pt; cat run/last.pt", "new"),
        ("tar cf all.tar run; rm -r run; tar xf all.tar; cat run/step_1/weights", "old"),
        ("ln run/last.pt best.pt; echo new >best.pt; cat run/last.pt", "new"),
        ("chmod 600 notes; touch -d 2001-01-01 notes; chmod 700 run; stat -c %a notes; date -r notes +%Y", "600 2001"),
        ("exec 3<notes; echo new >/proc/self/fd/3; echo er >>/proc/self/cwd/notes; cat notes", "new er"),
        ("mkdir new; cd new; /bin/pwd | xargs basename; readlink /proc/self/cwd | grep -c view- || true", "new 0"),
        ("mkdir bin; cp /bin/sh bin; printf '#!%s/bin/sh -e\\necho $0 $1' $PWD >go; chmod +x go; ./go on", "./go on"),
        ("cp -a run copy; chmod 750 copy; tar cf all.tar copy; rm -r copy; tar xpf all.tar; stat -c %a copy", "750"),
        ("mkdir bin; cp /bin/echo bin/made; PATH=$PWD/bin:$PATH; nice made new", "new"),
        ("echo new >notes; env -i /bin/sh -c 'echo er >>notes; cat notes'", "new er"),
        ("mkfifo pipe; echo through >pipe & cat pipe", "through"),
        ("printf new >\"$(printf 'caf\\351\\n.pt')\"; cat caf*", "new"),
    ],
)  # fmt: skip
def test_a_shell_s_commands(way, script, output, tmp_path):
    before = state_of(fill(tmp_path, FILES))
    tried = Tried(way, tmp_path, script)
    assert tried.output().split() == output.split() and tried.run["protection"] == way
    assert state_of(tmp_path) == before


PROGRAMS = {
    "sqlite": """
import sqlite3
with sqlite3.connect("runs.db") as database: database.execute("create table losses as select 'new'")
print(*sqlite3.connect("runs.db").execute("select * from losses").fetchone())
""",
    "a module that the job writes": """
import os, sys
sys.path.insert(0, os.getcwd())
try: import made
except ImportError: open("made.py", "w").write("print('new')")
import made
""",
    "the free space of a new folder": """
import os, shutil
os.mkdir("new"); shutil.disk_usage("new"); print("new")
""",
    "a file without a name": """
import os
file = os.open("run", os.O_TMPFILE | os.O_WRONLY); os.write(file, b"new")
os.link(f"/proc/self/fd/{file}", "named", src_dir_fd=0, follow_symlinks=True); print(open("named").read())
""",
    "changes through a descriptor that only reads": """
import os
file = os.open("notes", os.O_RDONLY); os.fchmod(file, 0); os.utime(file, (0, 0)); print("new")
""",
    "sockets and semaphores": """
import multiprocessing
with multiprocessing.get_context("fork").Manager() as manager, multiprocessing.Lock(): print(manager.list(["new"])[0])
""",
    "a library that the job builds": """
import ctypes, _json, shutil
shutil.copy(_json.__file__, "run/built.so"); ctypes.CDLL("run/built.so"); print("new")
""",
}


@in_both_ways
@pytest.mark.parametrize("name", PROGRAMS)
def test_programs(way, name, tmp_path):
    before = state_of(fill(tmp_path, FILES | {"runs.db": ""}))
    assert Tried(way, tmp_path, [*PYTHON, "-B", "-c", PROGRAMS[name]]).output() == "new\n"
    assert state_of(tmp_path) == before


@in_both_ways
def test_pytorch_s_own_ways_to_save(way, tmp_path):
    program = """
import safetensors.torch, torch, torch.distributed.checkpoint as dcp
state = {"weight": torch.ones(3)}
torch.save(state, "run/last.pt"); assert torch.load("run/last.pt")["weight"].sum() == 3
safetensors.torch.save_file(state, "notes"); assert safetensors.torch.load_file("notes")["weight"].sum() == 3
torch.jit.save(torch.jit.script(torch.nn.ReLU()), "run/step_1/weights"); torch.jit.load("run/step_1/weights")
dcp.save(state, checkpoint_id="run"); dcp.load(state, checkpoint_id="run")
print(sum(torch.utils.data.DataLoader(torch.ones(4), num_workers=1)).item())
"""
    before = state_of(fill(tmp_path, FILES))
    assert Tried(way, tmp_path, [sys.executable, "-W", "ignore", "-c", program]).output() == "4.0\n"
    assert state_of(tmp_path) == before


@in_both_ways
def test_shared_memory_and_a_temporary_folder_on_another_file_system(way, tmp_path):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as name:
        memory = fill(Path(name), {"temporary/own": "old", "last.pt": "old"})
        before = state_of(fill(tmp_path, FILES)), state_of(memory).keys(), (memory / "last.pt").stat()
        script = f"""rm -r $TMPDIR; mkdir $TMPDIR; ls {memory}; cd $(mktemp -d); echo new >a; cp a {memory}/last.pt
                     mv $PWD {tmp_path}/run/step_2; cd /; cat {tmp_path}/run/step_2/a {memory}/last.pt"""
        output = Tried(way, tmp_path, script, TMPDIR=str(memory / "temporary")).output()
        assert output.split() == ["last.pt", "temporary", "new", "new"]
        assert (state_of(tmp_path), state_of(memory).keys(), (memory / "last.pt").stat()) == before


@pytest.mark.skipif(os.geteuid() == 0, reason="root may write anywhere")
@in_both_ways
def test_real_permissions_still_hold(way, tmp_path):
    fill(tmp_path, FILES)
    (tmp_path / "notes").chmod(0o444), (tmp_path / "run").chmod(0o555)
    assert Tried(way, tmp_path, "echo >notes || rm -f run/last.pt || true").output().count("Permission denied") == 2


@in_both_ways
def test_caches_gain_new_files_and_lose_none(way, tmp_path):
    hub = fill(tmp_path / "home/hub", {"models--m/refs/main": "old"})
    project = fill(tmp_path / "home/project", {"helper.py": ""})
    script = f"""{sys.executable} -S -c 'import helper'; cd {hub}; echo new | tee models--m/refs/main last.pt
                 mkdir models--m/blobs; cd models--m/blobs; echo new | tee 1 tmp.lock 2.incomplete
                 ln -s blobs/1 ../weights"""
    variables = {"HF_HOME": str(hub.parent), "HF_HUB_CACHE": "", "PYTHONDONTWRITEBYTECODE": ""}
    before = set(state_of(tmp_path))
    Tried(way, project, script + "; false", **variables)
    assert set(state_of(tmp_path)) == before
    Tried(way, project, script, **variables).output()
    gained = sorted(path.name.partition(".cpython")[0] for path in set(state_of(tmp_path)) - before)
    assert gained == ["1", "__pycache__", "blobs", "helper", "tmp.lock", "weights"]
    assert [(hub / "models--m" / name).read_text() for name in ("refs/main", "weights")] == ["old", "new\n"]


BY_SYSTEM_CALL = """
import ctypes, os, platform
unlink, chmod = {"x86_64": (263, 268), "aarch64": (35, 53)}[platform.machine()]
call = ctypes.CDLL(None, use_errno=True).syscall
if call(chmod, -100, b"notes", 0o600) | call(unlink, -100, b"notes", 0):
    raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), "notes")
print(os.path.exists("notes"))
"""


def test_a_private_view_needs_neither_the_c_library_nor_the_environment(tmp_path):
    before = state_of(fill(tmp_path, FILES))
    assert Tried("private_view", tmp_path, ["env", "-i", *PYTHON, "-B", "-c", BY_SYSTEM_CALL]).output() == "False\n"
    assert state_of(tmp_path) == before


@needs_landlock
@pytest.mark.parametrize(
    "command", [[*PYTHON, "-c", BY_SYSTEM_CALL], ["env", "LD_PRELOAD=", "/bin/sh", "-c", "echo >notes"]]
)
def test_what_cannot_be_diverted_is_refused(command, tmp_path):
    before = state_of(fill(tmp_path, FILES))
    tried = Tried("diverted", tmp_path, command)
    assert "allow ptrace" in tried.run["reason"] and "notes" in tried.said and state_of(tmp_path) == before


def test_with_no_protection_the_command_never_starts(tmp_path):
    before = state_of(fill(tmp_path, FILES))
    line = [*forbidding("ptrace,landlock"), os.environ["GRADPARITY_PROGRAM"], "check", "--", "rm", "notes"]
    done = subprocess.run(line, cwd=tmp_path, capture_output=True, text=True, timeout=60)
    assert done.returncode == 3 and "SYS_PTRACE" in done.stdout and state_of(tmp_path) == before


@in_both_ways
@pytest.mark.parametrize(
    ("words", "remedy"),
    [
        ("docker run image", "inside the container"),
        ("sbatch train.sh", "inside the batch script"),
        ("ssh node2", "on each machine"),
        ("srun --export NONE train", "--export=ALL"),
    ],
)
def test_a_program_that_hands_the_job_to_a_daemon_is_refused(way, words, remedy, tmp_path):
    shutil.copy("/bin/echo", tmp_path / words.split()[0])  # stands in for it
    tried = Tried(way, tmp_path, words.split(), PATH=f"{tmp_path}:{os.environ['PATH']}")
    assert remedy in tried.run["reason"] and words.split()[1] not in tried.log.split()
