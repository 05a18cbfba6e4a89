"""Where work runs: the cores, chunks of voxels, and progress on standard error."""

import gc
import logging
import math
import os
import re
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any

log = logging.getLogger("verdictmri")

# Batch systems that do not confine a job to its cores still say how many it was given.
_ALLOTMENT_VARIABLES = ("SLURM_CPUS_PER_TASK", "NSLOTS", "NCPUS", "LSB_DJOB_NUMPROC")


def allotted_cores() -> int:
    """The cores that this process may use, by its affinity, its container's quota and its batch system."""
    from loky import cpu_count

    stated = (os.environ.get(name, "") for name in _ALLOTMENT_VARIABLES)
    return max(1, min([cpu_count(), *(int(value) for value in stated if value.isdecimal())]))


def is_out_of_memory(error: BaseException) -> bool:
    """torch and ITK report it as a RuntimeError."""
    said = isinstance(error, RuntimeError) and re.search(
        "(?i)out of memory|allocate memory|alloc_failed|bad_alloc|not enough memory", str(error)
    )
    return isinstance(error, MemoryError) or bool(said)


@contextmanager
def without_garbage_collection() -> Iterator[None]:
    """For loading and compiling, which make many lasting objects: collecting meanwhile takes a third of their time."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


@cache
def _thread_pools() -> Any:
    """Finding them takes milliseconds. numpy's is the one that matters."""
    import_module("numpy")
    return import_module("threadpoolctl").ThreadpoolController()


@contextmanager
def one_blas_thread() -> Iterator[None]:
    """Results then do not depend on the cores, and small matrices are done sooner."""
    # The numerical core also runs on a GPU machine with only torch and scipy.
    with _thread_pools().limit(limits=1, user_api="blas") if find_spec("threadpoolctl") else nullcontext():
        yield


def in_threads[Item, Result](work: Callable[[Item], Result], items: Sequence[Item], threads: int) -> Iterator[Result]:
    """`map` over a pool of threads; array libraries release the interpreter lock while they compute."""
    if threads == 1 or len(items) == 1:
        yield from map(work, items)
        return
    pool = ThreadPoolExecutor(threads)
    try:
        yield from pool.map(work, items)
    finally:
        pool.shutdown(cancel_futures=True)


def in_background[Result](work: Callable[[], Result], threads: int) -> Callable[[], Result]:
    """Start the work if there is a core to spare. The function that comes back waits for its result."""
    if threads == 1:
        return cache(work)
    pool = ThreadPoolExecutor(1)
    future = pool.submit(work)
    pool.shutdown(wait=False)
    return future.result


def chunks(whole: int | slice, size: int) -> list[slice]:
    """Of a count, or of a slice with a start and a stop."""
    first, end = (whole.start, whole.stop) if isinstance(whole, slice) else (0, whole)
    return [slice(start, min(start + size, end)) for start in range(first, end, size)]


def equal_chunks(whole: int | slice, about: int) -> list[slice]:
    """One, or an even number of about equal chunks, so that no thread is left to work alone at the end.

    Their size is an odd multiple of 16: rows that lie a power of two apart crowd one another out of the cache.
    """
    length = whole.stop - whole.start if isinstance(whole, slice) else whole
    count = 1 if length <= about else 2 * math.ceil(length / about / 2)
    return chunks(whole, 16 * (math.ceil(length / count / 16) | 1))


@contextmanager
def progress(description: str, total: int) -> Iterator[Callable[[int], None]]:
    """Yield a function that advances a progress bar, which shows only where messages are switched on."""
    if not log.isEnabledFor(logging.INFO):
        yield lambda _: None
        return
    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), refresh_per_second=2) as bar:
        task = bar.add_task(description, total=total)
        yield lambda steps: bar.advance(task, steps)
