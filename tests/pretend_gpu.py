"""A CUDA device played by the CPU. Values are real, and torch's rules on devices are enforced.

A tensor is on it if its storage is marked. It cannot show a GPU's speed, rounding or missing kernels.
"""

from contextlib import contextmanager, nullcontext

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

GPU = torch.device("cuda:0")
MAY_MIX = {"copy_", "_has_compatible_shallow_copy_type", "__set__"}


def is_on_gpu(tensor):
    return getattr(tensor.untyped_storage(), "is_on_gpu", False)


def tensors_in(*things):
    return [leaf for leaf in tree_leaves(things) if isinstance(leaf, Tensor)]


def placed(result, on_gpu):
    for tensor in tensors_in(result) if on_gpu else ():
        tensor.untyped_storage().is_on_gpu = True
    return result


class Generator(torch.Generator):
    def __new__(cls, device="cpu"):
        return super().__new__(cls)

    def __init__(self, device="cpu"):
        self.pretended = torch.device(device)

    @property
    def device(self):
        return self.pretended


class Rules(TorchFunctionMode):
    operations = 0  # on the GPU

    def __torch_function__(self, function, _, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), function.__name__
        if name == "__get__":
            return self.attribute(function, args[0])
        if name in ("to", "cpu"):
            return self.moved(*args, **kwargs) if name == "to" else self.moved(args[0], "cpu")
        if name == "_parse_to":
            return function(*args, **kwargs)
        given = tensors_in(args, kwargs)
        on_gpu = any(map(is_on_gpu, given))
        if on_gpu and name in ("numpy", "__array__"):
            raise TypeError("can't convert a cuda tensor to numpy")
        if name in ("__getitem__", "__setitem__") and is_on_gpu(args[0]):
            given = tensors_in(args[2:])  # the indices may be on the CPU
        if on_gpu and name not in MAY_MIX and any(tensor.ndim and not is_on_gpu(tensor) for tensor in given):
            raise RuntimeError(f"{name}: expected all tensors to be on the same device")
        if kwargs.get("device") is not None:
            on_gpu, kwargs["device"] = torch.device(kwargs["device"]).type == "cuda", "cpu"
        if (generator := kwargs.get("generator")) and (generator.device.type == "cuda") != on_gpu:
            raise RuntimeError(f"{name}: the generator is on another device")
        self.operations += on_gpu
        return placed(function(*args, **kwargs), on_gpu and name not in MAY_MIX)

    def attribute(self, getter, tensor):
        pretended = {"device": GPU, "is_cuda": True, "is_cpu": False} if is_on_gpu(tensor) else {}
        return pretended.get(getter.__self__.__name__, placed(getter(tensor), is_on_gpu(tensor)))

    def moved(self, tensor, *args, copy=False, **kwargs):
        device, dtype, *_ = torch._C._nn._parse_to(*args, **kwargs)
        on_gpu = is_on_gpu(tensor) if device is None else device.type == "cuda"
        if args and isinstance(args[0], Tensor):
            on_gpu = is_on_gpu(args[0])
        return placed(tensor.to(dtype=dtype, copy=copy or on_gpu != is_on_gpu(tensor)), on_gpu)


@contextmanager
def pretend_gpu(monkeypatch):
    answers = {
        "is_available": True,
        "device_count": 1,
        "mem_get_info": (200 << 20, 1 << 30),
        "memory_reserved": 0,
        "memory_allocated": 0,
        "get_rng_state": None,
        "set_rng_state": None,
        "manual_seed": None,
        "synchronize": None,
        "is_current_stream_capturing": False,
        "device": nullcontext(),
    }
    with monkeypatch.context() as patch, Rules() as rules:
        for name, answer in answers.items():
            patch.setattr(torch.cuda, name, lambda *_, answer=answer, **__: answer)
        patch.setattr(torch, "Generator", Generator)
        patch.setattr(torch.backends.cudnn, "is_acceptable", lambda _: False)
        yield rules
