"""Arithmetic on several voxels at once, written as LLVM instructions. All compiled code shares its exp and log."""

from collections.abc import Iterable
from typing import Any

from llvmlite import ir

_FUSED_MULTIPLY_ADD = ["contract"]
_LN_2 = 0.6931471806
_ROUNDER = 1.5 * 2**23  # adding this to a float32 rounds it to a whole number, which lands in the lowest bits
_MANTISSA_BITS, _EXPONENT_BIAS = 23, 127


def instruction(builder: Any, name: str, *values: Any) -> Any:
    """One of LLVM's own functions, such as sqrt, of vectors of one type."""
    kind = values[0].type
    full_name = f"llvm.{name}.v{kind.count}{kind.element.intrinsic_name}"
    function = builder.module.globals.get(full_name)
    return builder.call(
        function or ir.Function(builder.module, ir.FunctionType(kind, [kind] * len(values)), full_name), values
    )


def align_stack(function: Any) -> None:
    """Or vectors that are put aside may straddle two pages of memory, which can halve a thread's speed."""
    function.attributes.alignstack = 64


class Vector:
    """Each operator adds its instruction to the code. A truth value is 1 or 0, and NaN carries through as in torch."""

    def __init__(self, builder: Any, value: Any) -> None:
        self.builder, self.value = builder, value

    def like(self, other: "Vector | float") -> "Vector":
        """A plain number stands for itself in every lane."""
        if isinstance(other, Vector):
            return other
        return Vector(self.builder, spread(self.builder, self.value.type.element(float(other)), self.value.type.count))

    def _arithmetic(self, name: str, other: "Vector | float") -> "Vector":
        result = getattr(self.builder, name)(self.value, self.like(other).value, flags=_FUSED_MULTIPLY_ADD)
        return Vector(self.builder, result)

    def __add__(self, other: "Vector | float") -> "Vector":
        return self._arithmetic("fadd", other)

    def __sub__(self, other: "Vector | float") -> "Vector":
        return self._arithmetic("fsub", other)

    def __mul__(self, other: "Vector | float") -> "Vector":
        return self._arithmetic("fmul", other)

    def __truediv__(self, other: "Vector | float") -> "Vector":
        return self._arithmetic("fdiv", other)

    __radd__, __rmul__ = __add__, __mul__

    def __rsub__(self, other: float) -> "Vector":
        return self.like(other) - self

    def __rtruediv__(self, other: float) -> "Vector":
        return self.like(other) / self

    def __neg__(self) -> "Vector":
        return Vector(self.builder, self.builder.fneg(self.value))

    def apply(self, name: str, *others: "Vector") -> "Vector":
        return Vector(self.builder, instruction(self.builder, name, self.value, *(other.value for other in others)))

    def choose(
        self, symbol: str, other: "Vector | float", if_so: "Vector | float" = 1, if_not: "Vector | float" = 0
    ) -> "Vector":
        """By a comparison, of which only != holds for NaN."""
        compare = self.builder.fcmp_unordered if symbol == "!=" else self.builder.fcmp_ordered
        holds = compare(symbol, self.value, self.like(other).value)
        return Vector(self.builder, self.builder.select(holds, self.like(if_so).value, self.like(if_not).value))

    def at_least(self, low: "Vector | float") -> "Vector":
        return self.choose("<", low, low, self)

    def at_most(self, high: "Vector | float") -> "Vector":
        return self.choose(">", high, high, self)

    def exp(self) -> "Vector":
        """Of float32, to 3e-7: a power of two, times Taylor's series. It stops at e⁻³⁰, above slow, tiny numbers."""
        x = self.at_least(-30).at_most(88)
        shifted = x * (1 / _LN_2) + (_ROUNDER + _EXPONENT_BIAS)
        r = x - (shifted - (_ROUNDER + _EXPONENT_BIAS)) * _LN_2
        power_of_two = self._from_bits(self.builder.shl(shifted._bits(), self._whole(_MANTISSA_BITS)))
        return (1 + r * (1 + r * (1 / 2 + r * (1 / 6 + r * (1 / 24 + r * (1 / 120 + r * (1 / 720))))))) * power_of_two

    def log(self) -> "Vector":
        """Of positive float32, to 1e-7: the nearest power of two, and the series of 2 artanh for the rest."""
        builder, mantissa = self.builder, self._whole(_MANTISSA_BITS)
        whole = builder.sub(builder.lshr((self * 2**0.5)._bits(), mantissa), self._whole(_EXPONENT_BIAS))
        rest = self * self._from_bits(builder.shl(builder.sub(self._whole(_EXPONENT_BIAS), whole), mantissa))
        z = (rest - 1) / (rest + 1)
        square = z * z
        series = 2 * z * (1 + square * (1 / 3 + square * (1 / 5 + square * (1 / 7))))
        return Vector(builder, builder.sitofp(whole, self.value.type)) * _LN_2 + series

    def _whole(self, number: int) -> Any:
        return spread(self.builder, ir.IntType(32)(number), self.value.type.count)

    def _bits(self) -> Any:
        return self.builder.bitcast(self.value, ir.VectorType(ir.IntType(32), self.value.type.count))

    def _from_bits(self, bits: Any) -> "Vector":
        return Vector(self.builder, self.builder.bitcast(bits, self.value.type))


def spread(builder: Any, number: Any, width: int) -> Any:
    """The same number in every lane."""
    first = builder.insert_element(ir.VectorType(number.type, width)(ir.Undefined), number, ir.IntType(32)(0))
    return builder.shuffle_vector(first, first, ir.VectorType(ir.IntType(32), width)(None))


def transposed(builder: Any, fours: list[Any]) -> list[Any]:
    """From four numbers of each of 16 voxels to each number of all voxels, by moves that processors do quickly."""

    def shuffled(a: Any, b: Any, lanes: Iterable[int]) -> Any:
        lanes = list(lanes)
        return builder.shuffle_vector(a, b, ir.VectorType(ir.IntType(32), len(lanes))(lanes))

    def interleaved(a: Any, b: Any, first: int) -> Any:
        """Within each four lanes: a's and b's at `first`, and then their next."""
        return shuffled(a, b, (four + first + lane for four in range(0, 16, 4) for lane in (0, 16, 1, 17)))

    rows = []
    for place in range(4):
        a, b, c, d = fours[place::4]
        rows.append(shuffled(shuffled(a, b, range(8)), shuffled(c, d, range(8)), range(16)))
    for _ in range(2):
        rows = [interleaved(rows[place], rows[place + 2], first) for place in (0, 1) for first in (0, 2)]
    return rows
