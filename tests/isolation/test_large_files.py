"""A large file that is opened for writing is copied only if the job does write to it."""

import sqlite3

import pytest
from isolation.ways import PYTHON, Tried, in_both_ways, state_of

SIZE = 1 << 30
OPEN = "import mmap, os; file = open('data', 'r+b', 0); memory = mmap.mmap(file.fileno(), 0)\n"


def data_set(folder, name="data"):
    with (folder / name).open("wb") as file:
        file.write(b"old")
        file.truncate(SIZE)


@in_both_ways
def test_reading_renaming_and_linking_cost_no_copy(way, tmp_path):
    data_set(tmp_path)
    inode, before = (tmp_path / "data").stat().st_ino, state_of(tmp_path)
    program = OPEN + "os.rename('data', 'a'); os.link('a', 'b'); print(memory[:3], os.stat('b').st_ino)"
    tried = Tried(way, tmp_path, [*PYTHON, "-c", program])
    assert tried.output() == f"b'old' {inode}\n" and "starts again" not in tried.said and state_of(tmp_path) == before


@in_both_ways
@pytest.mark.parametrize(
    "change",
    [
        "memory[:3] = b'new'",
        "file.write(b'new')",
        "os.write((pipe := os.pipe())[1], b'new'); os.readv(pipe[0], [memoryview(memory)[:3]])",
        "file.truncate(0); os.pwrite(file.fileno(), b'new', 0)",
    ],
)
def test_a_job_that_writes_starts_again_with_its_own_copy(way, change, tmp_path):
    data_set(tmp_path)
    before = state_of(tmp_path)
    tried = Tried(way, tmp_path, [*PYTHON, "-c", OPEN + f"{change}; os.system('head -c 3 data')"])
    assert tried.output() == "new" and tried.said.count("starts again") == 1 and state_of(tmp_path) == before


@in_both_ways
def test_a_large_database_is_written_to(way, tmp_path):
    database = sqlite3.connect(tmp_path / "runs.db", isolation_level=None)
    database.execute("create table losses as select zeroblob(40000000)")
    database.close()
    before = state_of(tmp_path)
    program = "import sqlite3; print(sqlite3.connect('runs.db').execute('delete from losses').rowcount)"
    assert Tried(way, tmp_path, [*PYTHON, "-c", program]).output() == "1\n" and state_of(tmp_path) == before


def test_many_files_do_not_cost_a_start_each(tmp_path):
    for number in range(9):
        data_set(tmp_path, f"shard{number}")
    program = "[open(f'shard{number}', 'r+b', 0).write(b'new') for number in range(9)]; print('written')"
    tried = Tried("private_view", tmp_path, [*PYTHON, "-c", program])
    assert tried.output() == "written\n" and tried.said.count("starts again") == 4
