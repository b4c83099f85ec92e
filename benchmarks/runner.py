"""Times the command line against plain papermill. Run it in a clone, after `make book`.

python benchmarks/runner.py
"""

import os
import platform
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

SCRIPTS = Path(sys.executable).parent
NOTEBOOK, POINTS, REPEATS = "setting", 16, 3


def seconds(program: str, *arguments: object) -> float:
    command = [str(SCRIPTS / program), *map(str, arguments)]
    started = time.perf_counter()
    subprocess.run(
        command, check=True, capture_output=True, env=os.environ | {"OMP_NUM_THREADS": "1"}
    )
    return time.perf_counter() - started


def median_seconds(*arguments: object) -> float:
    return statistics.median(seconds("icl-companion", *arguments) for _ in range(REPEATS))


def prose_edit(scratch: Path) -> float:
    """A rebuild after one more sentence, in a copy of the sources and results."""
    seconds("icl-companion", "init", scratch / "copy")
    shutil.copytree("_build/results", scratch / "copy/_build/results")
    os.chdir(scratch / "copy")
    seconds("icl-companion", "build")
    with Path("index.md").open("a", encoding="utf-8") as page:
        page.write("\nOne more sentence.\n")
    return seconds("icl-companion", "build")


def main() -> None:
    print(f"{platform.system()} {platform.machine()}, {os.cpu_count()} cores")
    print(f"--help: {median_seconds('--help'):.2f} s; list: {median_seconds('list'):.2f} s")
    print(f"unchanged rebuild: {median_seconds('build'):.1f} s")
    with tempfile.TemporaryDirectory() as name:
        scratch, home = Path(name), Path.cwd()
        ours = median_seconds("run", NOTEBOOK, "--out", scratch / "one")
        plain = ["papermill", scratch / "one/notebook.ipynb", scratch / "out.ipynb"]
        loop = [seconds(*plain, "-p", "seed", seed) for seed in range(POINTS)]
        theirs = statistics.median(loop)
        print(f"one notebook: {ours:.1f} s, papermill {theirs:.1f} s, ratio {ours / theirs:.2f}")

        grid = scratch / "grid.yml"
        grid.write_text(f"notebook: {NOTEBOOK}\ngrid: {{seed: {list(range(POINTS))}}}", "utf-8")
        sweep = seconds("icl-companion", "sweep", grid, "--out", scratch / "sweep")
        print(f"{POINTS} points: {sweep:.0f} s, loop {sum(loop):.0f} s, {sum(loop) / sweep:.2f}x")
        print(f"prose edit: {prose_edit(scratch):.1f} s")
        os.chdir(home)


if __name__ == "__main__":
    main()
