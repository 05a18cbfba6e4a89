"""Where work runs: the device, the cores, chunks of voxels, and progress on standard error."""

import logging
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, TypeVar

from verdictmri.errors import InputError

if TYPE_CHECKING:
    import torch

Item = TypeVar("Item")
Result = TypeVar("Result")

log = logging.getLogger("verdictmri")

# Batch systems that do not confine a job to its cores still say how many it was given.
_ALLOTMENT_VARIABLES = ("SLURM_CPUS_PER_TASK", "NSLOTS", "NCPUS", "LSB_DJOB_NUMPROC")


def allotted_cores() -> int:
    """The cores that this process may use, by its affinity, its container's quota and its batch system."""
    from loky import cpu_count

    stated = (os.environ.get(name, "") for name in _ALLOTMENT_VARIABLES)
    return max(1, min([cpu_count(), *(int(value) for value in stated if value.isdecimal())]))


def choose_device(name: str = "auto") -> "torch.device":
    import torch

    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    available = ["cpu", *(["cuda"] if torch.cuda.is_available() else [])]
    available += [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    if name not in available:
        raise InputError(f"There is no device '{name}' here. Choose from: auto, {', '.join(available)}.")
    return torch.device(name)


@contextmanager
def single_threaded() -> Iterator[None]:
    """Keep each array operation on one thread, so that results do not depend on the number of cores."""
    import torch

    # Freeing one large block makes glibc keep smaller ones for reuse; otherwise page faults cost a third of a fit.
    torch.empty(30 << 20, dtype=torch.uint8)
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with ExitStack() as stack:
            if find_spec("threadpoolctl"):  # the numerical core also runs on a GPU machine with only torch and scipy
                stack.enter_context(import_module("threadpoolctl").threadpool_limits(1, user_api="blas"))
            yield
    finally:
        torch.set_num_threads(before)


def in_threads(work: Callable[[Item], Result], items: Sequence[Item], threads: int) -> Iterator[Result]:
    """`map` over a pool of threads; array libraries release the interpreter lock while they compute."""
    if threads == 1 or len(items) == 1:
        yield from map(work, items)
        return
    pool = ThreadPoolExecutor(threads)
    try:
        yield from pool.map(work, items)
    finally:
        pool.shutdown(cancel_futures=True)


def chunks(count: int, size: int) -> list[slice]:
    return [slice(start, min(start + size, count)) for start in range(0, count, size)]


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
