"""Each fault happens to real processes. Nothing may be lost, left running or left half-written."""

import json
import os
import signal

import pytest
from small_book import wait_until

GOOD = ("_build/results/alpha", "_build/results/beta", "_build/html")
posix_only = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals or limits")
# A long native call that holds the interpreter's lock, so that the kernel cannot end itself.
HANG = "open('hanging', 'w').close(); sum(range(10**13))"
FILE_LIMIT = """\
import os, resource, signal
resource.prlimit(os.getppid(), resource.RLIMIT_FSIZE, (500, 500))"""


def assert_recovers(book, before):
    wait_until(lambda: not book.processes(), seconds=30)
    assert book.snapshot(*GOOD) == before
    book.write("fault.py", "")
    assert "1 of 1 checks passed" in book.command("build")
    assert not list(book.root.glob("_build/**/*.partial"))
    assert not list(book.root.glob("_build/results/*.failed.ipynb"))


def inject(book, code):
    book.write("fault.py", code)
    book.run_first("beta", "exec(open('fault.py').read())")
    return book.snapshot(*GOOD)


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("1 / 0", "code cell 2 (`exec(before)`): ZeroDivisionError"),
        ("import sys; sys.exit(0)", "code cell 2 (`exec(before)`): SystemExit"),
        ("import psutil; psutil.Process().kill()", "code cell 2 (`exec(before)`): KernelDied"),
        (HANG, "code cell 2 (`exec(before)`): TimeLimit"),
        ("import warnings; warnings.warn('odd')", "UserWarning: odd"),
        ("n = 60", "check failed: n is small"),
    ],
    ids=["error", "exit", "killed", "hang", "warning", "check"],
)
def test_a_failing_notebook_is_named_and_kept(built, code, message):
    before = inject(built, code)
    limit = ["--cell-timeout", 3] if code == HANG else []
    assert message in built.command("build", *limit, status=1)
    assert "exec(before)" in built.read("_build/results/beta.failed.ipynb")
    if code == "n = 60":
        assert message in built.command("build", status=1)  # the second time too
    assert_recovers(built, before)


@posix_only
@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGKILL"])
def test_a_stopped_runner_takes_its_kernel_along(built, name):
    before = inject(built, HANG)
    runner = built.start("build")
    wait_until((built.root / "hanging").exists)
    runner.send_signal(getattr(signal, name))
    assert "Traceback" not in runner.communicate(timeout=60)[0]
    assert runner.returncode != 0
    assert_recovers(built, before)


def test_a_write_that_fails(built):
    if not hasattr(pytest.importorskip("resource"), "prlimit"):
        pytest.skip("needs Linux's prlimit")
    before = inject(built, FILE_LIMIT)
    assert "File too large" in built.command("build", status=1)
    assert_recovers(built, before)


def test_damaged_results_are_made_again(built):
    built.write("_build/results/alpha/results.json", '{"format": 1, "val')
    built.write("_build/results/beta/figures/plot.svg", "edited")
    output = built.command("build")
    assert "alpha will run: its results.json is missing or damaged" in output
    assert "beta will run: its figures/plot.svg is missing or was edited" in output
    assert built.square("_build/results/alpha") == 9


def test_a_replacement_killed_between_its_renames_is_undone(built):
    (built.root / "_build/results/beta").rename(built.root / "_build/results/.beta.previous")
    assert "2 up to date, 0 to run" in built.command("build")


def test_two_builds_at_once_take_turns(built):
    built.edit("notebooks/beta.py", "n: int = 3", "n: int = 4")
    builds = [built.start("build"), built.start("build")]
    outputs = "".join(build.communicate(timeout=300)[0] for build in builds)
    assert [build.returncode for build in builds] == [0, 0], outputs
    assert outputs.count("beta will run") == 1
    assert "16.0" in built.read("_build/html/book/alpha.html")


def test_a_stale_kernelspec_and_a_stray_environment_are_ignored(built):
    stale = {"argv": ["no-such-python", "{connection_file}"], "display_name": "", "language": ""}
    built.write("jupyter/kernels/python3/kernel.json", json.dumps(stale))
    for folder in (".venv", "env"):
        built.write(f"{folder}/lib/notebooks/broken.ipynb", "{ not a notebook")
    built.edit("notebooks/beta.py", "n: int = 3", "n: int = 4")
    built.command("build", JUPYTER_PATH=str(built.root / "jupyter"))
    assert built.square("_build/results/beta") == 16
