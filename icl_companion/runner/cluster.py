"""Runs jobs on dask.distributed workers, which share no folder with the client."""

import tempfile
from collections.abc import Iterable, Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from icl_companion import results
from icl_companion.errors import CompanionError, InputError
from icl_companion.runner import fingerprint
from icl_companion.runner.execute import Executor, OnProgress, Settings, Workers, execute
from icl_companion.runner.notebook import Job
from icl_companion.runner.sources import PACKAGE

CONNECT_SECONDS = 15
Files = dict[str, bytes]  # by relative path


@contextmanager
def connect(address: str, jobs: Iterable[Job]) -> Iterator[tuple[Executor, int]]:
    """An executor on the scheduler at `address`, and how many jobs its workers take at once."""
    try:
        from distributed import Client
    except ImportError:
        raise InputError('--scheduler needs dask: pip install "distributed>=2025.1"') from None
    for job in jobs:
        _input_files(job)
    try:
        client = Client(address, timeout=CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(f"No dask scheduler answers at {address}: {error}") from None
    with client:
        try:
            client.wait_for_workers(1, timeout=CONNECT_SECONDS)
        except TimeoutError:
            raise InputError(f"The scheduler at {address} has no workers.") from None
        # Twice the threads, so that workers which join later find something to do.
        yield partial(_execute_remotely, client), 2 * sum(client.nthreads().values())


def _input_files(job: Job) -> list[Path]:
    """The user's own files and modules that the job reads, which must travel with it."""
    files: list[Path] = []
    for name, path in fingerprint.input_paths(job).items():
        if path.is_absolute() or ".." in path.parts:
            raise InputError(f"To reach a cluster, {name} must be a relative path without `..`.")
        files += filter(Path.is_file, path.iterdir()) if path.is_dir() else [path]
    modules = map(Path, fingerprint.code_hashes(job))
    return files + [m for m in modules if m.suffix == ".py" and m.parts[0] != PACKAGE.name]


def _execute_remotely(
    client: Any, job: Job, folder: Path, settings: Settings, workers: Workers, _: OnProgress
) -> results.Results:
    from distributed import KilledWorker

    inputs = {path.as_posix(): path.read_bytes() for path in _input_files(job)}
    future = client.submit(_on_worker, job, settings, inputs, pure=False)
    while not future.done():
        if workers.stopped.wait(0.1):
            future.cancel()
            raise CompanionError("it was interrupted")
    try:
        error, files = future.result()
    except (KilledWorker, CancelledError, OSError, ImportError) as lost:
        raise CompanionError(f"the cluster could not run it: {lost}") from None
    _unpack(files, folder)
    if error:
        raise error
    recorded = results.read(folder)
    if difference := fingerprint.why_stale(recorded, job, kinds=("code", "libraries")):
        raise CompanionError(f"the worker's installation is not this one: {difference}")
    return recorded


def _on_worker(job: Job, settings: Settings, inputs: Files) -> tuple[CompanionError | None, Files]:
    from distributed import get_worker

    worker, workers, error = get_worker(), Workers(), None
    task = worker.state.tasks[worker.get_current_task()]

    def stop_if_cancelled(_: float) -> None:
        if task.state == "cancelled":
            workers.stop()

    with tempfile.TemporaryDirectory() as scratch:
        here, folder = Path(scratch, "here"), Path(scratch, "result")
        here.mkdir()
        folder.mkdir()
        _unpack(inputs, here)
        try:
            execute(job, folder, replace(settings, directory=here), workers, stop_if_cancelled)
        except CompanionError as failure:
            error = failure
        files = filter(Path.is_file, folder.rglob("*"))
        return error, {file.relative_to(folder).as_posix(): file.read_bytes() for file in files}


def _unpack(files: Files, folder: Path) -> None:
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
