"""Runs one job in a worker process and turns what it leaves into a result folder."""

import json
import os
import platform
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

from icl_companion import results
from icl_companion.errors import CompanionError, InputError, ModelUnavailableError
from icl_companion.runner import fingerprint, folders
from icl_companion.runner.notebook import Job

CELL_TIMEOUT = 3600
_THREAD_VARIABLES = ("OMP", "MKL", "OPENBLAS", "RAYON")


@dataclass(frozen=True)
class Settings:
    """How notebooks are run. One thread each keeps results independent of `--jobs`."""

    offline: bool = False
    cell_timeout: int = CELL_TIMEOUT
    threads: int = 1
    directory: Path = Path()  # the kernel's working folder


@dataclass(frozen=True)
class Task:
    """A job and the folder for its result. Under `strict` a flawed result is not accepted."""

    job: Job
    folder: Path
    strict: bool = False
    label: str = ""


@dataclass
class Workers:
    """The running workers, so that another thread can stop them."""

    running: set["subprocess.Popen[str]"] = field(default_factory=set)
    stopped: threading.Event = field(default_factory=threading.Event)

    def stop(self) -> None:
        self.stopped.set()
        for worker in list(self.running):
            _hang_up(worker)


OnProgress = Callable[[float], object]  # takes the share of the notebook that has run
Executor = Callable[[Job, Path, Settings, Workers, OnProgress], results.Results]


def flaws(recorded: results.Results) -> list[str]:
    """Failed checks and warnings: what keeps a result out of the book."""
    return [
        f"check failed: {check.name} (measured {check.measured:.4g}, "
        f"required {check.relation} {check.threshold:.4g})"
        for check in recorded.failed_checks
    ] + [f"warning: {text.strip()}" for text in recorded.provenance.get("warnings", [])]


def perform(
    task: Task, executor: Executor, settings: Settings, workers: Workers, on_progress: OnProgress
) -> results.Results:
    """Run the task. Its folder is replaced on success, and left as it was on failure."""
    folders.require_replaceable(task.folder)
    kept = task.folder.with_name(f"{task.folder.name}.failed.ipynb")
    with folders.replacing(task.folder) as partial:
        try:
            recorded = executor(task.job, partial, settings, workers, on_progress)
            if task.strict and (found := flaws(recorded)):
                raise CompanionError("\n  ".join([f"{recorded.notebook} is not sound:", *found]))
        except CompanionError as error:
            notebook = partial / folders.NOTEBOOK_NAME
            if isinstance(error, InputError) or not notebook.is_file():
                raise
            shutil.move(notebook, kept)
            raise CompanionError(f"{error}\n  The notebook is kept at {kept}") from None
        folders.require_replaceable(task.folder)  # a long run leaves time to add to it
    kept.unlink(missing_ok=True)
    return recorded


def execute(
    job: Job,
    folder: Path,
    settings: Settings,
    workers: Workers,
    on_progress: OnProgress,
) -> results.Results:
    """Run the job into an empty folder."""
    # Taken first: an edit made during the run must leave this result stale.
    depends_on = fingerprint.fingerprint(job, settings.directory)
    started = time.monotonic()
    with tempfile.TemporaryFile() as log:
        answer = _ask_worker(job, folder, settings, workers, on_progress, log)
        if "failure" not in answer:
            log.seek(0)
            last_words = log.read().decode(errors="replace").strip().rpartition("\n")[2]
            raise CompanionError(f"The process for {job.notebook.stem} ended early. {last_words}")
    if answer["failure"]:
        raise _explain(job.notebook.stem, answer["cell"], *answer["failure"])

    has_record = (folder / results.FILE_NAME).exists()
    recorded = results.read(folder) if has_record else results.Results()
    recorded.notebook, recorded.parameters = job.notebook.stem, job.values
    recorded.provenance |= {
        **depends_on,
        "models": fingerprint.model_revisions(job),  # known only now, if it was downloaded
        "source_hash": fingerprint.digest(json.dumps(depends_on["code"]).encode()),
        "seed": job.values.get("seed"),
        "device": job.values.get("device", "cpu"),
        "threads": settings.threads,
        "python": platform.python_version(),
        "platform": f"{platform.system()} {platform.machine()}",
        "seconds": round(time.monotonic() - started, 1),
        "warnings": answer["warnings"],
        "files": folders.file_hashes(folder),
    }
    results.write(recorded, folder)
    return recorded


def _ask_worker(
    job: Job,
    folder: Path,
    settings: Settings,
    workers: Workers,
    on_progress: OnProgress,
    log: IO[bytes],
) -> dict[str, Any]:
    request = {
        "text": job.notebook.text,
        "suffix": job.notebook.suffix,
        "values": job.values,
        "folder": str(folder),
        "cell_timeout": settings.cell_timeout,
    }
    worker = subprocess.Popen(
        [sys.executable, "-P", "-m", "icl_companion.runner.worker"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=log,
        cwd=settings.directory,
        env=_environment(folder, settings),
        encoding="utf-8",
        start_new_session=True,  # Ctrl-C reaches the runner alone, which then hangs up
    )
    assert worker.stdin and worker.stdout
    workers.running.add(worker)
    answer: dict[str, Any] = {}
    try:
        if not workers.stopped.is_set():
            with suppress(OSError, ValueError):  # it died, or was stopped, before reading
                worker.stdin.write(json.dumps(request) + "\n")
                worker.stdin.flush()
            for line in worker.stdout:
                answer = json.loads(line)
                if "progress" not in answer:
                    break
                on_progress(answer["progress"])
    finally:
        _hang_up(worker)
        worker.wait()
        worker.stdout.close()
        workers.running.discard(worker)
    return answer


def _hang_up(worker: "subprocess.Popen[str]") -> None:
    with suppress(OSError):
        assert worker.stdin
        worker.stdin.close()


def _environment(folder: Path, settings: Settings) -> dict[str, str]:
    return {
        **os.environ,
        **{f"{name}_NUM_THREADS": str(settings.threads) for name in _THREAD_VARIABLES},
        **({"HF_HUB_OFFLINE": "1"} if settings.offline else {}),
        results.FOLDER_VARIABLE: str(folder),
        "HF_HUB_DISABLE_PROGRESS_BARS": "1",
        "TQDM_DISABLE": "1",
        "PYTHONHASHSEED": "0",
        "PYTHONUTF8": "1",
    }


def _explain(stem: str, cell: str, kind: str, message: str) -> CompanionError:
    if kind == ModelUnavailableError.__name__:
        return ModelUnavailableError(message)
    if kind in (InputError.__name__, "ArgumentError"):
        return InputError(f"{stem}: {message}")
    if kind in ("MemoryError", "OutOfMemoryError") or "can't allocate memory" in message:
        return InputError(f"{stem} needs more memory than there is, in {cell}. Lower its sizes.")
    return CompanionError(f"{stem} failed in {cell}: {kind}: {message}")
