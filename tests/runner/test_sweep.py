import csv
import io
import json
import subprocess
import sys
from contextlib import ExitStack

import psutil
import pytest
from small_book import REPOSITORY, wait_until

from icl_companion.errors import InputError
from icl_companion.runner.sources import Sources
from icl_companion.runner.sweep import Sweep

HUNDRED = list(range(1, 101))


def summary(book, out="runs/grid"):
    return list(csv.DictReader(io.StringIO(book.read(f"{out}/summary.csv"))))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("grid: {n: [1, 2, 101]}", r"n must be in \[1, 100\]"),
        ("grid: {m: [1]}", "no parameter 'm'"),
        ("gird: {n: [1]}", "Did you mean 'grid'"),
        ("grid: {n: 1}", "must be a list"),
        ("grid: {n: [1, 1e0]}", "lists a value twice"),
        ("grid:\n  n: [1]\n  n: [2]", "line 4: 'n' is given twice"),
        ("grid: {n: [1]}\nparameters: {n: 2}", "under both"),
        ("grid: {n: [1]}\nprofile: fast", "no profile 'fast'"),
        (f"grid: {{n: {HUNDRED}, before: {HUNDRED}, extra: [a, b]}}", "20,000 points"),
    ],
)
def test_every_point_is_checked_before_any_runs(book, text, message):
    book.write("grid.yml", f"notebook: beta\n{text}\n")
    with pytest.raises(InputError, match=message):
        Sweep.read(book.root / "grid.yml", Sources(book.root))


def test_the_example_sweeps_are_valid():
    files = sorted(REPOSITORY.glob("sweeps/*.yml"))
    assert len(files) >= 3
    assert all(len(Sweep.read(file, Sources(REPOSITORY)).points) > 1 for file in files)


def test_a_sweep_carries_on_past_a_failure_and_reports_it(book):
    text = "\ufeffnotebook: beta\r\ngrid:\r\n  n: [1e1, 60]\r\n  before: ['=$x^', '']\r\n"
    (book.root / "grid.yml").write_bytes(text.encode())
    assert "2 of 4 points failed" in book.command("sweep", "grid.yml", status=1)
    rows = [(row["n"], row["before"], row["point.status"], row["square"]) for row in summary(book)]
    assert rows == [
        ("10", "'=$x^", "failed", ""),
        ("10", "", "passed", "100"),
        ("60", "'=$x^", "failed", ""),
        ("60", "", "checks failed", "3600"),
    ]
    assert (book.root / "runs/grid/overview.png").read_bytes().startswith(b"\x89PNG")


def test_an_interrupted_sweep_resumes(book):
    book.write("pause.py", "if n == 2:\n    open('paused', 'w').close()\n    sum(range(10**13))")
    book.run_first("beta", "exec(open('pause.py').read())")
    book.write("grid.yml", "notebook: beta\ngrid: {n: [1, 2, 3]}")
    sweep = book.start("sweep", "grid.yml", "--jobs", 1)
    wait_until((book.root / "paused").exists)
    sweep.terminate()
    sweep.communicate(timeout=60)
    wait_until(lambda: not book.processes())
    book.write("pause.py", "")
    assert "1 up to date, 2 to run" in book.command("sweep", "grid.yml")
    assert [row["square"] for row in summary(book)] == ["1", "4", "9"]


# The first kernel to get here reports which dask worker is above it, and waits to be killed.
VOLUNTEER = """\
import os, time, psutil
if (note := os.environ.get("VOLUNTEER")) and not os.path.exists(note):
    with open(note, "w") as file:
        file.write(f"{os.getpid()} {psutil.Process().parent().ppid()}")
    time.sleep(600)"""


def test_a_cluster_that_loses_a_worker_gives_the_local_summary(book, tmp_path):
    book.run_first("alpha", VOLUNTEER)  # alpha imports the user's own modules
    book.write("data/extra.txt", "12345")
    grid = "notebook: alpha\nparameters: {extra: data/extra.txt}\ngrid: {n: [1, 2, 3, 4]}"
    book.write("grid.yml", grid)
    book.command("sweep", "grid.yml", "--out", "local")
    note, contact = tmp_path / "volunteer", tmp_path / "scheduler.json"

    with ExitStack() as stack:

        def dask(role, *arguments):
            folder = tmp_path / f"{role}{len(list(tmp_path.iterdir()))}"
            folder.mkdir()
            command = [sys.executable, "-m", "dask", role, *arguments, "--host", "127.0.0.1"]
            command += ["--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
            variables = psutil.Process().environ() | {"VOLUNTEER": str(note)}
            process = subprocess.Popen(command, cwd=folder, env=variables)
            stack.callback(process.wait)
            stack.callback(process.kill)
            return process

        dask("scheduler", "--port", "0", "--scheduler-file", str(contact))
        wait_until(lambda: contact.exists() and contact.read_text().strip().endswith("}"))
        address = json.loads(contact.read_text())["address"]
        workers = [dask("worker", address, "--nthreads", "1", "--no-nanny") for _ in range(2)]
        sweep = book.start("sweep", "grid.yml", "--scheduler", address)
        stack.callback(sweep.kill)
        wait_until(lambda: sweep.poll() is not None or (note.exists() and note.read_text()))
        assert sweep.poll() is None, sweep.communicate()[0]
        kernel, victim = map(int, note.read_text().split())
        next(worker for worker in workers if worker.pid == victim).kill()
        output = sweep.communicate(timeout=300)[0]

    assert sweep.returncode == 0, output
    assert book.read("runs/grid/summary.csv") == book.read("local/summary.csv")
    assert [row["square"] for row in summary(book)] == ["6", "9", "14", "21"]
    wait_until(lambda: not psutil.pid_exists(kernel), seconds=30)
