"""One function as machine code, with the tensors that go in and come out."""

from collections.abc import Callable
from threading import Lock
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_unflatten

from verdictmri.fusion.planning import WIDTH, Plan
from verdictmri.fusion.recording import Recording

_RECORDING = Lock()  # torch notes in one global whether any thread records
Layout = tuple[tuple[int | None, Any], ...]  # for each leaf its place among the tensors, or else the leaf itself


class Program:
    def __init__(self, function: Callable[[list[Tensor]], Any], examples: list[Tensor]) -> None:
        """Of the examples, only the types and the shapes past the voxels count."""
        from verdictmri.fusion.machine_code import machine_code

        recording = Recording()
        # Only outside inference mode does torch break its larger operations down.
        with torch.inference_mode(False), torch.no_grad():
            inputs: list[Tensor] = [
                recording.note("input", (float(number),), (1, *tensor.shape[1:]), tensor.dtype)
                for number, tensor in enumerate(examples)
            ]
            with _RECORDING, recording:
                leaves, self._structure = tree_flatten(function(inputs))
            outputs, self._layout = distinct_tensors(leaves)
            for number, output in enumerate(outputs, start=len(inputs)):
                serials = recording.stand_in(output).serials.numpy().flatten()
                recording.note("output", (serials, float(number)), (0,), output.dtype)
        self._outputs = [(output.shape[1:], output.dtype) for output in outputs]
        self.plan = Plan(recording)
        self._tables = np.array([table.ctypes.data for table in self.plan.tables], np.uint64)
        self._code = machine_code(self.plan.loops)

    def __call__(self, tensors: list[Tensor]) -> Any:
        if (voxels := max(map(len, tensors))) < WIDTH:
            tensors = [tensor[torch.arange(WIDTH) % len(tensor)] for tensor in tensors]
        run, outputs = self.bound(tensors)
        run()
        return self.result([one[:voxels].to(dtype) for one, (_, dtype) in zip(outputs, self._outputs, strict=True)])

    def bound(self, tensors: list[Tensor]) -> tuple[Callable[[], None], list[Tensor]]:
        """A function that runs the code on these tensors, and the outputs that it fills. Truth values are 0 or 1."""
        if (voxels := max(map(len, tensors))) < WIDTH:
            raise ValueError(f"fused code needs {WIDTH} voxels, not {voxels}")
        arrays = [tensor.to(_as_stored(tensor.dtype)).reshape(len(tensor), -1).expand(voxels, -1) for tensor in tensors]
        outputs = [torch.empty(shape.numel(), voxels, dtype=_as_stored(dtype)).T for shape, dtype in self._outputs]
        arrays += outputs
        places = [(one.data_ptr(), one.stride(1) * one.itemsize, one.stride(0) * one.itemsize) for one in arrays]
        described, workspace = np.array(places, np.uint64), torch.empty(self.plan.size, dtype=torch.uint8)

        def run(_kept_alive: list[Tensor] = arrays) -> None:
            self._code(voxels, described.ctypes.data, self._tables.ctypes.data, workspace.data_ptr())

        return run, [one.view(voxels, *shape) for one, (shape, _) in zip(outputs, self._outputs, strict=True)]

    def result(self, outputs: list[Tensor]) -> Any:
        """In the form that the function gave it."""
        return rebuilt(outputs, self._layout, self._structure)


def _as_stored(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32


def distinct_tensors(leaves: list[Any]) -> tuple[list[Tensor], Layout]:
    """One tensor in several places stays one, as `Voxels.is_plain` needs."""
    tensors = {id(leaf): leaf for leaf in leaves if isinstance(leaf, Tensor)}
    places = {key: place for place, key in enumerate(tensors)}
    layout = tuple((places[id(leaf)], None) if isinstance(leaf, Tensor) else (None, leaf) for leaf in leaves)
    return list(tensors.values()), layout


def rebuilt(tensors: list[Tensor], layout: Layout, structure: Any) -> Any:
    return tree_unflatten([leaf if place is None else tensors[place] for place, leaf in layout], structure)
