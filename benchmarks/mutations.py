"""Can the tests fail? Breaks `icl_companion.theory` in a temporary copy, one fault at a time.

python benchmarks/mutations.py [MODULE]...

The faults are in mutations.toml. The exit status is 0 if all are caught, 1 if some survive, and
2 if the run proves nothing: a fault no longer fits the code, or the unbroken copy fails.
"""

import argparse
import contextlib
import importlib
import multiprocessing
import os
import shutil
import sys
import tempfile
import time
import tomllib
from pathlib import Path
from typing import NoReturn

import pytest
from hypothesis import Phase, settings

ROOT = Path(__file__).resolve().parents[1]
THEORY = Path("icl_companion/theory")
LOG, TIME_LIMIT = "pytest.log", 600
# A fork server imports these once for all runs. It must never import the package itself.
PRELOAD = ["torch", "torch._dynamo", "scipy.stats", "pytest", "beartype"]


def refuse(message: str) -> NoReturn:
    print(message, file=sys.stderr)
    sys.exit(2)


def run_pytest(copy: Path, tests: list[str]) -> NoReturn:
    """The body of a fresh process, which exits with pytest's status."""
    os.chdir(copy)
    sys.path.insert(0, str(copy))  # ahead of the installed package
    sys.dont_write_bytecode = True  # cached bytecode can outlive an edit of the same length
    # The profile in conftest.py inherits this: one failing example is enough, unshrunk.
    settings.register_profile("unshrunk", phases=[Phase.explicit, Phase.generate])
    settings.load_profile("unshrunk")
    files = [f"tests/theory/{name}" for name in tests]
    with Path(LOG).open("w", encoding="utf-8") as log, contextlib.redirect_stdout(log):
        status = pytest.main(["-x", "-q", "--tb=line", *files])
    imported = Path(importlib.import_module("icl_companion.theory").__path__[0])
    if imported != copy / THEORY:
        refuse(f"the tests imported {imported}, not the copy")
    sys.exit(int(status))


def first_failure(copy: Path, tests: list[str]) -> str | None:
    """pytest's line on the first test that fails, or None if all pass."""
    process = multiprocessing.Process(target=run_pytest, args=(copy, tests), daemon=True)
    process.start()
    process.join(TIME_LIMIT)
    process.kill()
    log = (copy / LOG).read_text("utf-8")
    if process.exitcode == pytest.ExitCode.OK:
        return None
    failures = [line for line in log.splitlines() if line.startswith("FAILED ")]
    if process.exitcode != pytest.ExitCode.TESTS_FAILED or not failures:
        refuse(f"{log}\nthe run of {', '.join(tests)} ended without a verdict")
    return failures[0].removeprefix("FAILED tests/theory/")


def survives(copy: Path, module: str, old: str, new: str, tests: list[str]) -> bool:
    path = copy / THEORY / f"{module}.py"
    source = path.read_text("utf-8")
    path.write_text(source.replace(old, new), "utf-8")
    failure = first_failure(copy, tests)
    path.write_text(source, "utf-8")
    print(f"{'caught' if failure else 'SURVIVED':8} {module}: {old}  ->  {new}")
    print(f"{'':8} {failure or 'no test failed'}", flush=True)
    return failure is None


def main() -> None:
    plan = tomllib.loads(Path(__file__).with_suffix(".toml").read_text("utf-8"))
    parser = argparse.ArgumentParser(description="Check that the tests catch deliberate faults.")
    parser.add_argument("modules", nargs="*", metavar="MODULE", help="by default, all of them")
    modules = parser.parse_args().modules or list(plan)
    if unknown := set(modules) - set(plan):
        refuse(f"no breaks for {', '.join(sorted(unknown))}; choose from {', '.join(plan)}")
    breaks = [(module, old, new) for module in modules for old, new in plan[module]["breaks"]]
    for module, old, _ in breaks:
        if (found := (ROOT / THEORY / f"{module}.py").read_text("utf-8").count(old)) != 1:
            refuse(f"{module}.py must hold {old!r} exactly once, not {found} times")

    if "forkserver" in multiprocessing.get_all_start_methods():
        multiprocessing.set_start_method("forkserver")
        multiprocessing.set_forkserver_preload(PRELOAD)
    started = time.perf_counter()
    with tempfile.TemporaryDirectory() as name:
        copy = Path(name).resolve()
        shutil.copy(ROOT / "pyproject.toml", copy)
        for folder in ("icl_companion", "tests"):
            shutil.copytree(ROOT / folder, copy / folder, ignore=shutil.ignore_patterns("*.pyc"))
        every_test = sorted({test for module in modules for test in plan[module]["tests"]})
        if failure := first_failure(copy, every_test):
            refuse(f"the unbroken copy fails: {failure}")
        print("the unbroken copy passes", flush=True)
        survivors = sum(survives(copy, *fault, plan[fault[0]]["tests"]) for fault in breaks)
    seconds = time.perf_counter() - started
    print(f"{len(breaks) - survivors} of {len(breaks)} caught in {seconds:.0f} s")
    sys.exit(1 if survivors else 0)


if __name__ == "__main__":
    main()
