"""A Numba type that holds one float32 for each of 16 voxels, so that one instruction serves them all.

Code that uses it reads as if it were for one voxel, with `where` in place of `if`. Numba's own vectoriser gives up on
anything as branched as a solver's step. No voxel's result depends on which others share its lanes.
"""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import njit, types
from numba.core import cgutils
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import intrinsic, lower_builtin, models, register_model

from verdictmri.fusion import vectors

WIDTH = 16
_FLOATS, _BITS = ir.VectorType(ir.FloatType(), WIDTH), ir.VectorType(ir.IntType(1), WIDTH)


class _LanesType(types.Type):
    """Of numbers, or of truth values."""


lanes, mask = _LanesType("lanes"), _LanesType("mask")
rows = types.CPointer(lanes)  # `row[i]` reads or writes 16 values

register_model(_LanesType)(
    lambda manager, kind: models.PrimitiveModel(manager, kind, _BITS if kind == mask else _FLOATS)
)


def new_rows(count: int) -> np.ndarray:
    """Zeros (count, WIDTH), aligned in memory as `rows_of` needs."""
    spare = np.zeros((count + 1) * WIDTH, np.float32)
    start = -spare.ctypes.data % (4 * WIDTH) // 4
    return spare[start : start + count * WIDTH].reshape(count, WIDTH)


def _as_lanes(context: Any, builder: Any, value: Any, kind: Any) -> Any:
    """A plain number stands for itself in every lane."""
    vectors.align_stack(builder.function)  # here, since every function that computes with lanes comes by
    if isinstance(kind, _LanesType):
        return value
    return vectors.spread(builder, context.cast(builder, value, kind, types.float32), WIDTH)


def _define(function: Callable[..., Any], arguments: int, result: Any, emit: Callable[..., Any]) -> None:
    """Teach Numba a function for lanes, or for lanes and plain numbers mixed."""

    @infer_global(function)
    class Typing(AbstractTemplate):
        def generic(self, kinds: tuple[Any, ...], _: Any) -> Any:
            return result(*kinds) if len(kinds) == arguments and any(isinstance(k, _LanesType) for k in kinds) else None

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return emit(builder, *(_as_lanes(context, builder, *pair) for pair in zip(values, signature.args, strict=True)))

    for kinds in {
        (_LanesType,) * arguments,
        (_LanesType, types.Number)[:arguments],
        (types.Number, _LanesType)[-arguments:],
    }:
        lower_builtin(function, *kinds)(lower)


def _call(name: str) -> Callable[..., Any]:
    return lambda builder, value: vectors.instruction(builder, name, value)


def _arithmetic(name: str) -> Callable[..., Any]:
    return lambda builder, a, b: getattr(builder, name)(a, b, flags=["contract"])  # allows fused multiply-adds


def _comparison(symbol: str) -> Callable[..., Any]:
    return lambda builder, a, b: builder.fcmp_ordered(symbol, a, b)


for _name, _instruction in {"add": "fadd", "sub": "fsub", "mul": "fmul", "truediv": "fdiv"}.items():
    for _operator in (getattr(operator, _name), getattr(operator, f"i{_name}")):
        _define(_operator, 2, lanes, _arithmetic(_instruction))
for _name, _symbol in {"lt": "<", "le": "<=", "gt": ">", "ge": ">="}.items():
    _define(getattr(operator, _name), 2, mask, _comparison(_symbol))
_define(operator.neg, 1, lanes, lambda builder, a: builder.fneg(a))
_define(abs, 1, lanes, _call("fabs"))
_define(operator.and_, 2, mask, lambda builder, a, b: builder.and_(a, b))
_define(operator.or_, 2, mask, lambda builder, a, b: builder.or_(a, b))
_define(operator.invert, 1, mask, lambda builder, a: builder.xor(a, _BITS([1] * WIDTH)))


def _instruction_for(result: Any, emit: Callable[..., Any], kinds: tuple[Any, ...]) -> tuple[Any, Callable[..., Any]]:
    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return emit(builder, *(_as_lanes(context, builder, *pair) for pair in zip(values, signature.args, strict=True)))

    return result(*kinds), lower


@intrinsic
def spread(_: Any, number: Any) -> Any:
    """The same number in every lane."""
    return _instruction_for(lanes, lambda builder, value: value, (number,))


@intrinsic
def where(_: Any, condition: Any, a: Any, b: Any) -> Any:
    return _instruction_for(lanes, lambda builder, *values: builder.select(*values), (condition, a, b))


@intrinsic
def minimum(_: Any, a: Any, b: Any) -> Any:
    """`b` where either is NaN."""
    return _instruction_for(lanes, lambda builder, x, y: builder.select(builder.fcmp_ordered("<", x, y), x, y), (a, b))


@intrinsic
def maximum(_: Any, a: Any, b: Any) -> Any:
    """`b` where either is NaN."""
    return _instruction_for(lanes, lambda builder, x, y: builder.select(builder.fcmp_ordered(">", x, y), x, y), (a, b))


@intrinsic
def sqrt(_: Any, value: Any) -> Any:
    return _instruction_for(lanes, _call("sqrt"), (value,))


@intrinsic
def inverse_sqrt(_: Any, positive: Any) -> Any:
    """To 3e-7, from the processor's estimate and one step of Newton's: far quicker than a root and a division."""

    def emit(builder: Any, value: Any) -> Any:
        (root := vectors.instruction(builder, "sqrt", value)).fastmath.add("fast")
        return builder.fdiv(_FLOATS([1.0] * WIDTH), root, flags=["fast"])

    return _instruction_for(lanes, emit, (positive,))


@intrinsic
def bits(_: Any, condition: Any) -> Any:
    """An integer whose bit n is set if lane n is true."""
    return _instruction_for(
        types.uint16, lambda builder, value: builder.bitcast(value, ir.IntType(WIDTH)), (condition,)
    )


@intrinsic
def rows_of(_: Any, array: Any) -> Any:
    """An array from `new_rows`, to be read and written a row at a time. The caller must keep the array alive."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.bitcast(context.make_array(array)(context, builder, values[0]).data, _FLOATS.as_pointer())

    return rows(array), lower


@intrinsic
def exp(_: Any, value: Any) -> Any:
    return _instruction_for(lanes, lambda builder, x: vectors.Vector(builder, x).exp().value, (value,))


@intrinsic
def log(_: Any, positive: Any) -> Any:
    return _instruction_for(lanes, lambda builder, x: vectors.Vector(builder, x).log().value, (positive,))


# For the functions that the compiled entry points call. They allocate nothing, and Python never calls them.
helper = njit(error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True, _nrt=False, forceinline=True)


@helper
def chebyshev(coefficients: Any, x: Any) -> Any:
    """A Chebyshev series and its slope, by Clenshaw's recurrence."""
    twice = x + x
    value, previous, slope, previous_slope = spread(0), spread(0), spread(0), spread(0)
    for order in range(len(coefficients) - 1, 0, -1):
        slope, previous_slope = twice * slope + (2 * value - previous_slope), slope
        value, previous = twice * value + (coefficients[order] - previous), value
    return x * value + (coefficients[0] - previous), x * slope + (value - previous_slope)


@intrinsic
def integers(_: Any) -> Any:
    """Room for one plain integer for each lane, which lasts as long as the calling function."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return cgutils.alloca_once(builder, ir.IntType(64), WIDTH)

    return types.CPointer(types.int64)(), lower


@intrinsic
def lowest_bit(_: Any, integer: Any) -> Any:
    return types.int64(types.int64), lambda context, builder, signature, values: builder.cttz(
        values[0], ir.IntType(1)(0)
    )


@helper
def load_block(source: np.ndarray, first: int, target: np.ndarray, offset: int, stride: int) -> None:
    """Copy 16 columns of `source` to every `stride`-th row of `target`. Lanes past the end are left alone."""
    count = min(WIDTH, source.shape[1] - first)
    for row in range(len(source)):
        if count == WIDTH:
            rows_of(target)[offset + row * stride] = _read(source[row], first)
        else:
            for lane in range(count):
                target[offset + row * stride, lane] = source[row, first + lane]


@helper
def store_lanes(value: Any, target: np.ndarray, first: int) -> None:
    """Write to 16 places of a vector, or as many as it has left."""
    for lane in range(min(WIDTH, len(target) - first)):
        target[first + lane] = _lane(value, lane)


@intrinsic
def _read(_: Any, vector: Any, first: Any) -> Any:
    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        start = builder.gep(context.make_array(vector)(context, builder, values[0]).data, [values[1]])
        return builder.load(builder.bitcast(start, _FLOATS.as_pointer()), align=4)

    return lanes(vector, types.int64), lower


@intrinsic
def _lane(_: Any, value: Any, lane: Any) -> Any:
    return types.float32(value, types.int64), lambda context, builder, signature, values: builder.extract_element(
        *values
    )
