"""Choosing the CPU or a GPU, and computing on it in full precision and within its memory."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from verdictmri.errors import InputError
from verdictmri.runtime import log, one_blas_thread

_BYTES_PER_ELEMENT = 400  # of a chunk of voxels × volumes: an allowance for a fitter's arrays, with room to spare


def choose_device(name: str = "auto") -> torch.device:
    available = ["cpu", *(["cuda"] if torch.cuda.is_available() else [])]
    available += [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    if name == "auto":
        if "cuda" not in available:
            return torch.device("cpu")
        if fault := _fault("cuda"):
            log.warning("Using the CPU, since this build of torch cannot run on the GPU: %s", fault)
        return torch.device("cpu" if fault else "cuda")
    if name not in available:
        raise InputError(f"There is no device '{name}' here. Choose from: auto, {', '.join(available)}.")
    if name != "cpu" and (fault := _fault(name)):
        raise InputError(f"This build of torch cannot run on {name}: {fault}. Install another, or choose cpu.")
    return torch.device(name)


def _fault(device: str) -> str | None:
    """A GPU can be listed and yet have no kernels in this build, so one small product is tried."""
    try:
        ones = torch.ones(2, 2, device=device)
        (ones @ ones).sum().item()
    except (RuntimeError, AssertionError) as error:
        return str(error).partition("\n")[0]
    return None


def elements_at_a_time(device: torch.device, on_cpu: int, on_gpu: int) -> int:
    """How many array elements to work on together. A GPU gets fewer than `on_gpu` if little of its memory is free."""
    if device.type != "cuda":
        return on_cpu
    unused_cache = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return max(1, min(on_gpu, (torch.cuda.mem_get_info(device)[0] + unused_cache) // _BYTES_PER_ELEMENT))


@contextmanager
def overriding(settings: Any, name: str, value: object) -> Iterator[None]:
    """Change one of torch's settings, and then give the caller's back."""
    before = getattr(settings, name)
    setattr(settings, name, value)
    try:
        yield
    finally:
        setattr(settings, name, before)


@contextmanager
def full_precision() -> Iterator[None]:
    """Multiply in true float32, whatever the caller has set. TF32 and bfloat16 keep three digits or fewer."""
    backends: Any = torch.backends
    cudnn, mkldnn = backends.cudnn, backends.mkldnn
    with ExitStack() as stack:
        for settings in (backends.cuda.matmul, cudnn.conv, cudnn.rnn, mkldnn.matmul, mkldnn.conv, mkldnn.rnn):
            stack.enter_context(overriding(settings, "fp32_precision", "ieee"))
        for kind in ("cpu", "cuda"):
            if torch.is_autocast_enabled(kind):
                stack.enter_context(torch.autocast(kind, enabled=False))
        yield


@contextmanager
def reproducible() -> Iterator[None]:
    """Compute in full precision, and each array operation on one thread, so that results do not depend on the cores."""
    # Freeing one large block makes glibc keep smaller ones for reuse; otherwise page faults cost a third of a fit.
    torch.empty(30 << 20, dtype=torch.uint8)
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with full_precision(), one_blas_thread():
            yield
    finally:
        torch.set_num_threads(before)
