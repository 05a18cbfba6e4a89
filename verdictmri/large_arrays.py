"""Arrays too large to hold in memory. They lie in a nameless temporary file, and are read a part at a time."""

import math
import mmap
import os
import tempfile
from contextlib import suppress

import numpy as np

_MOST_IN_MEMORY = 2**29  # bytes


class _FileMap(mmap.mmap):
    """Tells our own files from a caller's, whose pages may hold changes that the file lacks."""


def new_volumes(shape: tuple[int, ...]) -> np.ndarray:
    """An empty float32 array (..., volumes) in Fortran's order. Whoever works through it calls `release` on the way."""
    size = 4 * math.prod(shape)
    if size > _MOST_IN_MEMORY and hasattr(os, "posix_fallocate"):
        with suppress(OSError), tempfile.TemporaryFile() as file:
            # Room is reserved now, since a disk that filled up later would kill the process. Without it, memory serves.
            os.posix_fallocate(file.fileno(), 0, size)
            return np.ndarray(shape, np.float32, _FileMap(file.fileno(), size), order="F")
    return np.empty(shape, np.float32, order="F")


def is_on_disk(array: np.ndarray) -> bool:
    return _file_of(array) is not None


def release(array: np.ndarray) -> None:
    """Give back the memory of what has been read or written. The values stay in the file, and come back when needed."""
    if (file := _file_of(array)) is not None:
        file.madvise(mmap.MADV_DONTNEED)


def copy_volumes(source: np.ndarray, volumes: np.ndarray | None = None, target: np.ndarray | None = None) -> np.ndarray:
    """All or some volumes of (..., volumes), as float32 in the same order in memory."""
    volumes = np.arange(source.shape[-1]) if volumes is None else volumes
    if target is None and not np.isfortran(source):
        return np.ascontiguousarray(source.take(volumes, axis=-1), np.float32)
    target = new_volumes((*source.shape[:-1], len(volumes))) if target is None else target
    for place, volume in enumerate(volumes):
        target[..., place] = source[..., volume]
        release(source)
        release(target)
    return target


def _file_of(array: np.ndarray) -> _FileMap | None:
    owner: object = array
    while isinstance(owner, np.ndarray):
        owner = owner.base
    return owner if isinstance(owner, _FileMap) else None
