"""The operations of torch that can be fused, by their names in its ATen library."""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from verdictmri.fusion.vectors import Vector


def _maximum(a: "Vector", b: "Vector") -> "Vector":
    return b.choose("!=", b, b, a.at_least(b))  # NaN if either is


def _minimum(a: "Vector", b: "Vector") -> "Vector":
    return b.choose("!=", b, b, a.at_most(b))


def _clamp(x: "Vector", low: "Vector | None" = None, high: "Vector | None" = None) -> "Vector":
    x = x if low is None else _maximum(x, low)
    return x if high is None else _minimum(x, high)


def _log(x: "Vector") -> "Vector":
    return x.choose(">", 0, x.choose("<", math.inf, x.log(), x), x.choose("==", 0, -math.inf, math.nan))


def _atan2(y: "Vector", x: "Vector") -> "Vector":
    """Of float32, to 4e-7. The angle is folded into the first sixteenth of a turn, where Taylor's series is short."""
    height, width = y.apply("fabs"), x.apply("fabs")
    if_equal = height.choose("==", 0, 0, 1)  # for 0/0 and ∞/∞
    ratio = height.choose("==", width, if_equal, _minimum(height, width) / _maximum(height, width))
    t = ratio / (1 + (1 + ratio * ratio).apply("sqrt"))  # the tangent of half the angle
    series = t.like(0)
    for power in range(15, 0, -2):
        series = 1 / power - t * t * series
    angle = 2 * t * series
    angle = height.choose(">", width, math.pi / 2 - angle, angle)
    sign_of_x = x.like(1).apply("copysign", x)  # also of −0
    return sign_of_x.choose("<", 0, math.pi - angle, angle).apply("copysign", y)


def _silu_backward(slope: "Vector", x: "Vector") -> "Vector":
    sigmoid = 1 / (1 + (-x).exp())
    return slope * sigmoid * (1 + x * (1 - sigmoid))


# Each takes the arguments of the operation, as vectors of one type.
ELEMENTWISE: dict[str, Callable[..., "Vector"]] = {
    "_to_copy": lambda x: x,
    "add": lambda a, b, alpha=None: a + (b if alpha is None else alpha * b),
    "sub": lambda a, b: a - b,
    "rsub": lambda a, b: b - a,
    "mul": lambda a, b: a * b,
    "div": lambda a, b: a / b,
    "neg": lambda x: -x,
    "reciprocal": lambda x: 1 / x,
    "square": lambda x: x * x,
    "cube": lambda x: x * x * x,
    "addcmul": lambda a, b, c, value=None: a + (b if value is None else value * b) * c,
    "addcdiv": lambda a, b, c: a + b / c,
    "lerp": lambda a, b, weight: a + weight * (b - a),
    "abs": lambda x: x.apply("fabs"),
    "sign": lambda x: x.choose(">", 0, 1, x.choose("<", 0, -1, 0)),
    "sqrt": lambda x: x.apply("sqrt"),
    "rsqrt": lambda x: 1 / x.apply("sqrt"),
    "cos": lambda x: x.apply("cos"),
    "acos": lambda x: x.apply("acos"),
    "atan2": _atan2,
    "copysign": lambda x, sign: x.apply("copysign", sign),
    "exp": lambda x: x.exp(),
    "log": _log,
    "sigmoid": lambda x: 1 / (1 + (-x).exp()),
    "silu": lambda x: x / (1 + (-x).exp()),
    "elu": lambda x: x.choose(">", 0, x, x.exp() - 1),
    "relu": lambda x: x.at_least(0),
    "silu_backward": _silu_backward,
    "threshold_backward": lambda slope, x, threshold: x.choose("<=", threshold, 0, slope),
    "clamp": _clamp,
    "clamp_min": _maximum,
    "clamp_max": _minimum,
    "maximum": _maximum,
    "minimum": _minimum,
    "where": lambda condition, a, b: condition.choose("!=", 0, a, b),
    "bitwise_and": lambda a, b: a * b,
    "logical_and": lambda a, b: a * b,
    "bitwise_or": lambda a, b: a.at_least(b),
    "bitwise_not": lambda x: 1 - x,
}
COMPARISONS = {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}
POWERS = {1: "_to_copy", 2: "square", 3: "cube"}

# What joins two values, and the value to start from.
REDUCTIONS = {
    "sum": ("add", 0.0),
    "mean": ("add", 0.0),
    "any": ("bitwise_or", 0.0),
    "amax": ("maximum", -math.inf),
    "amin": ("minimum", math.inf),
}

# These only say where values are, and so cost nothing once they are recorded.
REARRANGEMENTS = {
    *("alias", "clone", "detach", "diagonal", "expand", "flip", "index", "index_select", "permute", "select", "slice"),
    *("split", "split_with_sizes", "squeeze", "t", "transpose", "unbind", "unsqueeze", "view", "_unsafe_view"),
}
FILLINGS = {"zeros_like": 0, "new_zeros": 0, "new_empty": 0, "ones_like": 1, "new_ones": 1}
