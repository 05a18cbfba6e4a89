"""Writing that survives being killed, a full disk, and other jobs on the same folder."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock


@contextmanager
def staging(scratch: Path, name: str) -> Iterator[Path]:
    """Hold the lock called `name` and yield an empty folder in `scratch`, from which files are renamed into place.

    The folder's name is fixed, so the next holder clears whatever a killed one left.
    """
    scratch.mkdir(parents=True, exist_ok=True)
    folder = scratch / f".{name}.partial"
    with FileLock(scratch / f".{name}.lock"):
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        try:
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)


def swap_in(scratch: Path, paths: list[Path]) -> None:
    """Give each path the file of its name in `scratch`, or none. Old ones all go first, so that no mix is left."""
    for path in reversed(paths):
        path.unlink(missing_ok=True)
    for path in paths:
        if (scratch / path.name).exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            (scratch / path.name).replace(path)


def replace_bytes(path: Path, content: bytes) -> None:
    """Make `path` hold `content`, whole or not at all, where no lock is needed or one is held already."""
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        partial.write_bytes(content)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_bytes(path: Path, content: bytes, scratch: Path, replace: bool = True) -> None:
    """Make `path` hold `content`, whole or not at all. `scratch` must be on the same file system."""
    with staging(scratch, path.name) as folder:
        if path.is_file() and (not replace or path.read_bytes() == content):
            return
        path.parent.mkdir(parents=True, exist_ok=True)
        (folder / path.name).write_bytes(content)
        (folder / path.name).replace(path)
