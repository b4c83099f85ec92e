"""Folders that appear whole or not at all, and never replace something that is not ours."""

import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from icl_companion import results
from icl_companion.errors import InputError
from icl_companion.runner.fingerprint import digest

NOTEBOOK_NAME = "notebook.ipynb"
_RESULT_ENTRIES = {results.FILE_NAME, NOTEBOOK_NAME, "figures", "tables"}
_LITTER = {".DS_Store", ".ipynb_checkpoints", "Thumbs.db", "desktop.ini"}


def entries(folder: Path) -> set[str]:
    """The names in a folder that is about to be written, which need not exist yet."""
    for path in (folder, *folder.parents):
        if path.exists() and not path.is_dir():
            raise InputError(f"{path} is a file, so {folder} cannot be used as a folder.")
    return {path.name for path in folder.iterdir()} - _LITTER if folder.exists() else set()


def require_replaceable(folder: Path) -> None:
    """Refuse unless the folder is absent, empty, or a result with nothing added to it."""
    if folder.resolve() == Path.cwd().resolve():
        raise InputError("The result folder cannot be the current folder. Name a new one.")
    if not (names := entries(folder)):
        return
    if added := sorted(names - _RESULT_ENTRIES):
        raise InputError(f"{folder} holds {added[0]}, which is no part of a result. It was kept.")
    if NOTEBOOK_NAME not in names or names == {NOTEBOOK_NAME}:
        raise InputError(f"{folder} is not a result folder. It was kept.")
    try:
        results.read(folder)
    except results.NewerFormatError:
        raise
    except InputError:
        pass  # a damaged result is there to be replaced


@contextmanager
def locked(path: Path, on_wait: Callable[[], object] = lambda: None) -> Iterator[None]:
    """Hold the lock file at `path`. The system frees it if this process dies."""
    path.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(path)
    try:
        lock.acquire(blocking=False)
    except Timeout:
        on_wait()
        lock.acquire()
    try:
        yield
    finally:
        with suppress(OSError):  # safe while held: a waiter sees that its file is gone, and retries
            path.unlink()
        lock.release()


def recover(folder: Path) -> None:
    """Put back a folder whose replacement was killed between its two renames."""
    previous = _beside(folder, "previous")
    if previous.exists() and not folder.exists():
        previous.rename(folder)


@contextmanager
def replacing(folder: Path) -> Iterator[Path]:
    """Yield an empty folder that takes the place of `folder` if the block succeeds."""
    folder = folder.resolve()
    partial, previous = _beside(folder, "partial"), _beside(folder, "previous")
    with locked(_beside(folder, "lock")):
        recover(folder)
        _remove(partial, previous)
        partial.mkdir()
        try:
            yield partial
            with suppress(FileNotFoundError):
                folder.rename(previous)
            partial.rename(folder)
        finally:
            recover(folder)
            _remove(partial, previous)


def _beside(folder: Path, role: str) -> Path:
    return folder.with_name(f".{folder.name}.{role}")


def _remove(*folders: Path) -> None:
    for folder in folders:
        shutil.rmtree(folder, ignore_errors=True)


def file_hashes(folder: Path) -> dict[str, str]:
    """A result's figures and tables, each with its hash."""
    files = sorted([*folder.glob("figures/[!.]*"), *folder.glob("tables/[!.]*")])
    return {f.relative_to(folder).as_posix(): digest(f.read_bytes()) for f in files if f.is_file()}


def why_incomplete(folder: Path, recorded: results.Results) -> str | None:
    """Which of a result's files has been lost or edited since it was written, if any."""
    if not (folder / NOTEBOOK_NAME).is_file():
        return f"its {NOTEBOOK_NAME} is missing"
    present = file_hashes(folder)
    for name, written in recorded.provenance.get("files", {}).items():
        if present.get(name) != written:
            return f"its {name} is missing or was edited"
    return None
