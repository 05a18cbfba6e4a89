"""Noting what torch code does to a voxel, by running it on a stand-in.

Every number that the code works out for the voxel gets a serial number. The stand-in is a tensor of serial numbers, so
torch itself does all slicing, transposing and stacking, and only arithmetic is noted.
"""

from functools import reduce
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from verdictmri.fusion.operations import (
    COMPARISONS,
    ELEMENTWISE,
    FILLINGS,
    POWERS,
    REARRANGEMENTS,
    REDUCTIONS,
)

# Serial numbers (integers), or constants (floats) with one for each result, or one constant for all.
Operand = np.ndarray | float | None


class Step(NamedTuple):
    """Its operation is elementwise, a reduction to one number, "input", "output", or "product" with a matrix."""

    operation: str
    operands: tuple[Operand, ...]
    results: np.ndarray  # consecutive serial numbers
    is_double: bool
    keywords: tuple[str, ...] = ()  # the names of the last operands


class Recording(TorchDispatchMode):
    """Within `with`, torch hands it each operation.

    It raises NotImplementedError for what cannot be fused, such as a branch that depends on the voxel. The stand-in
    could take the operations itself, but torch would then spend most of a second loading its distributed tensors.
    """

    def __init__(self) -> None:
        super().__init__()
        self.steps: list[Step] = []
        self.count = 0  # of serial numbers

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or torch would load its own compiler, only to turn it off

    def __torch_dispatch__(self, function: Any, subclasses: Any, arguments: Any = (), named: Any = None) -> Any:
        name, named = function.overloadpacket.__name__, named or {}
        if StandIn not in subclasses:
            return function(*arguments, **named)
        if name.startswith("index") and any(isinstance(one, StandIn) for one in tree_leaves(arguments[1:])):
            raise NotImplementedError("an index that depends on the voxel")
        if not name.endswith("_"):
            return _result(self, function, name, arguments, named)
        if not isinstance(first := arguments[0], StandIn):
            raise NotImplementedError(f"{name} on a constant")
        result = arguments[1] if name == "copy_" else _result(self, function, name[:-1], arguments, named)
        first.serials.copy_(self.stand_in(result, first.dtype).serials.clone())  # its views change with it
        return first

    def note(
        self, operation: str, operands: tuple[Operand, ...], shape: Any, dtype: torch.dtype, keywords: Any = ()
    ) -> "StandIn":
        results = np.arange(self.count, self.count + torch.Size(shape).numel())
        self.count += len(results)
        self.steps.append(Step(operation, operands, results, dtype == torch.float64, tuple(keywords)))
        return StandIn(torch.tensor(results).view(shape), dtype)

    def elementwise(self, operation: str, *arguments: Any, dtype: torch.dtype | None = None, **named: Any) -> "StandIn":
        given = [*arguments, *named.values()]
        tensors = [one for one in given if isinstance(one, Tensor)]
        shape = np.broadcast_shapes(*(one.shape for one in tensors))
        # As in torch, a single constant does not widen the type.
        dtype = dtype or reduce(torch.promote_types, (one.dtype for one in tensors if one.ndim))
        is_logic = operation.startswith(("bitwise", "logical", "_to_copy")) or (operation, len(tensors)) == ("mul", 2)
        if not (dtype.is_floating_point or is_logic):
            dtype = torch.float32
        if dtype == torch.float64 and operation in ("exp", "log", "sigmoid", "silu", "elu", "atan2"):
            raise NotImplementedError(f"{operation} of float64")
        result = self.note(operation, tuple(_operand(one, shape) for one in given), shape, dtype, named)
        if operation not in COMPARISONS:
            return result
        return StandIn(self.stand_in(result, torch.float32).serials, torch.bool)  # kept as a float32 0 or 1

    def stand_in(self, tensor: Tensor, dtype: torch.dtype | None = None) -> "StandIn":
        """Also for a constant."""
        if isinstance(tensor, StandIn) and dtype in (None, tensor.dtype):
            return tensor
        return self.elementwise("_to_copy", tensor, dtype=dtype)

    def reduction(self, operation: str, x: "StandIn", dim: Any, keepdim: bool = False) -> "StandIn":
        along = x.serials.movedim(int(np.ravel(dim)[0]), -1)
        shape = x.serials.sum(dim, keepdim).shape
        dtype = x.dtype if x.dtype.is_floating_point or operation == "any" else torch.float32
        if not along.shape[-1]:
            result = self.note("_to_copy", (REDUCTIONS[operation][1],), shape, dtype)
        elif shape.numel() == 1:
            result = self.note(operation, (along.numpy().flatten(),), shape, dtype)
        else:
            parts = [StandIn(part.reshape(shape), x.dtype) for part in along.unbind(-1)]
            result = reduce(lambda a, b: self.elementwise(REDUCTIONS[operation][0], a, b), parts)
        return self.elementwise("div", result, along.shape[-1]) if operation == "mean" else result

    def product(self, left: Tensor, right: Tensor, bias: Tensor | None = None) -> "StandIn":
        """Of a matrix of constants with the voxel, on either side."""
        if isinstance(bias, StandIn) or isinstance(left, StandIn) == isinstance(right, StandIn):
            raise NotImplementedError("a product needs constant weights")
        shape = len(left), right.shape[1]
        voxel, weights = (left, right.T) if isinstance(left, StandIn) else (right, left)
        if not isinstance(voxel, StandIn) or voxel.numel() != weights.shape[1]:
            raise NotImplementedError("a product with several vectors for each voxel")
        offsets = np.zeros(len(weights)) if bias is None else _operand(bias, shape)
        return self.note("product", (voxel.serials.numpy().flatten(), _operand(weights), offsets), shape, voxel.dtype)


def _operand(argument: Any, shape: Any = None) -> Operand:
    if not isinstance(argument, Tensor):
        return None if argument is None else float(argument)
    values = argument.serials.numpy() if isinstance(argument, StandIn) else argument.detach().numpy().astype(float)
    return values if shape is None else np.broadcast_to(values, shape).flatten()


class StandIn(Tensor):
    """It works only within its `Recording`."""

    serials: Tensor
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, serials: Tensor, dtype: torch.dtype) -> "StandIn":
        self = Tensor._make_wrapper_subclass(cls, serials.shape, serials.stride(), dtype=dtype)
        self.serials = serials
        return self

    @classmethod
    def __torch_dispatch__(cls, function: Any, _: Any, arguments: Any = (), named: Any = None) -> Any:
        raise RuntimeError(f"{function} on a stand-in outside its recording")


def _result(recording: Recording, function: Any, name: str, arguments: Any, named: dict[str, Any]) -> Any:
    first, *others = arguments
    if name in REARRANGEMENTS and isinstance(first, StandIn):
        moved = function(first.serials, *others, **named)
        if isinstance(moved, Tensor):
            return StandIn(moved, first.dtype)
        return [StandIn(part, first.dtype) for part in moved]
    if name in ("cat", "stack"):
        dtype = reduce(torch.promote_types, (part.dtype for part in first))
        return StandIn(function([recording.stand_in(one, dtype).serials for one in first], *others), dtype)
    if name in FILLINGS or name == "new_full":
        value = others[1] if name == "new_full" else FILLINGS[name]
        shape = others[0] if others else first.shape
        return recording.note("_to_copy", (float(value),), shape, named.get("dtype") or first.dtype)
    if name == "_to_copy" and named.get("dtype", first.dtype).is_floating_point:
        return recording.elementwise(name, first, dtype=named.get("dtype"))
    if name == "pow" and isinstance(others[0], int | float) and others[0] in POWERS:
        return recording.elementwise(POWERS[int(others[0])], first)
    if name in ("mm", "addmm") and not named:
        return recording.product(arguments[-2], arguments[-1], first if name == "addmm" else None)
    if name in REDUCTIONS and others and not named and np.size(others[0]) == 1:
        return recording.reduction(name, *arguments)
    if (name in ELEMENTWISE or name in COMPARISONS) and name != "_to_copy" and set(named) <= _KEYWORDS.get(name, set()):
        return recording.elementwise(name, *arguments[: 1 if name == "elu" and others in ([], [1]) else None], **named)
    raise NotImplementedError(f"{function} cannot be fused")


_KEYWORDS = {"add": {"alpha"}, "addcmul": {"value"}}
