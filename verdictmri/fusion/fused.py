"""Calling a function of many voxels as fused code where that pays, and as it is elsewhere."""

from collections.abc import Callable
from threading import Lock
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_unflatten

from verdictmri.fusion.planning import WIDTH, Plan
from verdictmri.fusion.recording import Recording, StandIn
from verdictmri.runtime import log

FEWEST_VOXELS = 30_000  # fewer are done before their code is ready


class Fusion:
    """Keeps the code of the functions that it has called. Unless it `is_on`, it only calls them."""

    def __init__(self, voxels: int = 0) -> None:
        self.expect(voxels)
        self._programs: dict[Any, _Program | None] = {}
        self._lock = Lock()

    def expect(self, voxels: int) -> None:
        """So many in all, on the CPU."""
        self.is_on = voxels >= FEWEST_VOXELS

    def __call__[Result](self, function: Callable[..., Result], *arguments: Any) -> Result:
        """`function(*arguments)`, to within rounding.

        Arguments and results are tensors with the voxels first, or tuples and dicts of those. A tensor with one voxel
        is shared by all. The function must treat each voxel alone, leave its arguments as they are, and give the same
        result every time. One that cannot be fused is called as it is.
        """
        leaves, structure = tree_flatten(arguments)
        tensors, layout = _distinct_tensors(leaves)
        if not self.is_on or isinstance(tensors[0], StandIn) or (voxels := max(map(len, tensors))) < WIDTH:
            return function(*arguments)
        key = function, repr(structure), layout, tuple((tensor.shape[1:], tensor.dtype) for tensor in tensors)
        with self._lock:
            if key not in self._programs:
                try:
                    self._programs[key] = _Program(lambda own: function(*_rebuilt(own, layout, structure)), tensors)
                except NotImplementedError as error:
                    log.debug("%s is not fused: %s", function, error)
                    self._programs[key] = None
        program = self._programs[key]
        return program(tensors, voxels) if program else function(*arguments)


class _Program:
    def __init__(self, function: Callable[[list[Tensor]], Any], tensors: list[Tensor]) -> None:
        from verdictmri.fusion.machine_code import machine_code

        recording = Recording()
        # Only outside inference mode does torch break its larger operations down.
        with torch.inference_mode(False), torch.no_grad():
            inputs: list[Tensor] = [
                recording.note("input", (float(number),), (1, *tensor.shape[1:]), tensor.dtype)
                for number, tensor in enumerate(tensors)
            ]
            leaves, self._structure = tree_flatten(function(inputs))
            outputs, self._layout = _distinct_tensors(leaves)
            for number, output in enumerate(outputs, start=len(inputs)):
                serials = recording.stand_in(output).serials.numpy().flatten()
                recording.note("output", (serials, float(number)), (0,), output.dtype)
        self._outputs = [(output.shape[1:], output.dtype) for output in outputs]
        self._plan = Plan(recording)
        self._tables = np.array([table.ctypes.data for table in self._plan.tables], np.uint64)
        self._run = machine_code(self._plan.loops)

    def __call__(self, tensors: list[Tensor], voxels: int) -> Any:
        inputs = [tensor.to(_as_stored(tensor.dtype)).reshape(len(tensor), -1).expand(voxels, -1) for tensor in tensors]
        outputs = [torch.empty(shape.numel(), voxels, dtype=_as_stored(dtype)).T for shape, dtype in self._outputs]
        arrays = np.array(
            [(one.data_ptr(), one.stride(1) * one.itemsize, one.stride(0) * one.itemsize) for one in inputs + outputs],
            np.uint64,
        )
        workspace = torch.empty(self._plan.size, dtype=torch.uint8)  # torch aligns it to 64 bytes
        self._run(voxels, arrays.ctypes.data, self._tables.ctypes.data, workspace.data_ptr())
        results = [
            one.view(voxels, *shape).to(dtype) for one, (shape, dtype) in zip(outputs, self._outputs, strict=True)
        ]
        return _rebuilt(results, self._layout, self._structure)


def _as_stored(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32


def _distinct_tensors(leaves: list[Any]) -> tuple[list[Tensor], tuple[tuple[int | None, Any], ...]]:
    """And for each leaf its place among them, or itself. One tensor in several places stays one, as `Voxels` needs."""
    tensors = {id(leaf): leaf for leaf in leaves if isinstance(leaf, Tensor)}
    places = {key: place for place, key in enumerate(tensors)}
    layout = tuple((places[id(leaf)], None) if isinstance(leaf, Tensor) else (None, leaf) for leaf in leaves)
    return list(tensors.values()), layout


def _rebuilt(tensors: list[Tensor], layout: tuple[tuple[int | None, Any], ...], structure: Any) -> Any:
    return tree_unflatten([leaf if place is None else tensors[place] for place, leaf in layout], structure)
