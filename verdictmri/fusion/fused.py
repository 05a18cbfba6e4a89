"""Calling a function of many voxels as fused code where that pays, and as it is elsewhere."""

from collections.abc import Callable
from inspect import ismethod
from threading import Lock
from typing import Any
from weakref import WeakMethod, ref

from torch.utils._pytree import tree_flatten

from verdictmri.fusion.program import Program, distinct_tensors, rebuilt
from verdictmri.fusion.recording import StandIn
from verdictmri.runtime import log

FEWEST_VOXELS = 30_000  # fewer are done before their code is ready


class Fusion:
    """Keeps the code of the functions that it has called. Unless it `is_on`, it only calls them."""

    def __init__(self, voxels: int = 0) -> None:
        self.expect(voxels)
        self._programs: dict[Any, Program | None] = {}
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
        tensors, layout = distinct_tensors(leaves)
        if not self.is_on or isinstance(tensors[0], StandIn) or not all(map(len, tensors)):
            return function(*arguments)
        # Weakly, since the function's owner holds this object, and its arrays should go as soon as it is done.
        known_as = WeakMethod(function) if ismethod(function) else ref(function)
        key = known_as, repr(structure), layout, tuple((tensor.shape[1:], tensor.dtype) for tensor in tensors)
        with self._lock:
            if key not in self._programs:
                try:
                    self._programs[key] = Program(lambda own: function(*rebuilt(own, layout, structure)), tensors)
                except NotImplementedError as error:
                    log.debug("%s is not fused: %s", function, error)
                    self._programs[key] = None
        program = self._programs[key]
        return program(tensors) if program else function(*arguments)
