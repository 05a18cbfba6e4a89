"""What a model's numbers are: their kinds, units and bounds. Units are µm, ms and µm²/ms."""

from dataclasses import dataclass
from math import log, pi
from typing import Any

# An array of voxels, a constant, or the stand-in from which the solver's code is written. All have arithmetic, and
# arrays and stand-ins also have methods such as `exp`.
Value = Any

DIFFUSIVITY_UNIT = "µm²/ms"


@dataclass(frozen=True)
class Quantity:
    """What a map holds."""

    description: str
    unit: str
    display: tuple[float, float]

    def describe(self) -> dict[str, str]:
        return {"Description": self.description, "Units": self.unit}


@dataclass(frozen=True)
class Kind:
    """What an argument of a shape stands for."""

    noun: str
    unit: str
    least: float  # a smaller value, or upper bound, is taken for one in other units
    most: float
    floor: float = 0.0  # the equation fails at 0, so a lower bound is raised to this
    searched_in_log: bool = False


FRACTION = Kind("Signal fraction", "1", 0.0, 1.0)
RADIUS = Kind("Radius", "µm", 0.01, 50.0, floor=0.01)
DIFFUSIVITY = Kind("Diffusivity", DIFFUSIVITY_UNIT, 0.02, 1000.0)
# Only its ratio to the radius squared shows in the signal.
RESTRICTED_DIFFUSIVITY = Kind("Diffusivity", DIFFUSIVITY_UNIT, 0.02, 5.0, floor=0.01, searched_in_log=True)
T2 = Kind("T2", "ms", 1.0, 10_000.0, floor=1.0)
T1 = Kind("T1", "ms", 10.0, 10_000.0, floor=1.0)
LIFETIME = Kind("Lifetime of water", "ms", 5.0, 1e6, floor=1.0, searched_in_log=True)


@dataclass(frozen=True)
class Parameter:
    """A fraction, or an argument of a shape. Equal bounds hold it."""

    name: str
    kind: Kind
    low: float
    high: float
    description: str
    display: tuple[float, float] | None = None  # by default from 0 to the upper bound
    share_of: str | None = None  # the bounds are multiples of this other parameter
    below: str | None = None  # the upper bound gives way to the lower bound of this other parameter
    on_log_scale: bool = False  # its prior is uniform in the logarithm
    has_map: bool = True

    @property
    def is_free(self) -> bool:
        return self.low < self.high

    @property
    def searched_in_log(self) -> bool:
        return (self.on_log_scale or self.kind.searched_in_log) and self.low > 0

    def at(self, position: Value) -> Value:
        """The value at a position from 0 to 1 between the bounds, on the scale that it is searched on."""
        if self.searched_in_log:
            return self.low * (position * log(self.high / self.low)).exp()
        return self.low + position * (self.high - self.low)


# The maps that are not parameters. No parameter may take one of their names.
OTHER_MAPS = {
    "axis": Quantity("Unit vector of the axis, in scanner RAS+ coordinates", "1", (-1, 1)),
    "theta": Quantity("Azimuth of the axis, from right towards anterior", "rad", (-pi, pi)),
    "phi": Quantity("Angle between the axis and superior", "rad", (0, pi / 2)),
    "cellularity": Quantity("Cellularity (f_ic / R³)", "1/µm³", (0, 0.005)),
    "chi2": Quantity("Reduced misfit: near 1 where the model explains the signal to within noise", "1", (0, 5)),
    "unexplained": Quantity(
        "1 where the misfit is too high for noise: the model does not explain the signal", "1", (0, 1)
    ),
    "s0": Quantity("Signal without diffusion weighting", "arbitrary", (0, 0)),
    "sigma": Quantity("Scatter of the noise in a b0 image", "arbitrary", (0, 0)),
    "predicted": Quantity("The fitted signal of each volume, in the order of the sources", "arbitrary", (0, 0)),
    "bic": Quantity("Bayesian information criterion: lower is better", "1", (0, 0)),
}
