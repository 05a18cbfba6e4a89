"""A tissue model as data. Fitters, the simulator, sidecars and pages ask it what it can do, never which one it is."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from verdictmri.models.parameters import OTHER_MAPS, Parameter, Quantity, Value
from verdictmri.models.shapes import SHAPES
from verdictmri.models.shapes.base import Shape

FASTEST_WATER = 3.05  # µm²/ms; only flowing blood seems faster
OPTIONAL_KEYS = ("t2", "t1", "lifetime", "exchanges_with")


def label_of(name: str) -> str:
    """A name as it stands in BIDS file names."""
    return re.sub("[^A-Za-z0-9]", "", name)


@dataclass(frozen=True)
class Compartment:
    fraction: str
    shape_name: str
    arguments: dict[str, str]  # for each argument of the shape, the name of its parameter
    t2: str | None = None
    t1: str | None = None
    lifetime: str | None = None  # of its water, which passes to the compartment whose fraction is `exchanges_with`
    exchanges_with: str | None = None

    @property
    def options(self) -> dict[str, str]:
        """Those of the optional keys that are set."""
        return {key: name for key in OPTIONAL_KEYS if (name := getattr(self, key))}

    @property
    def shape(self) -> Shape:
        return SHAPES[self.shape_name]

    @property
    def parameter_names(self) -> list[str]:
        return [
            *(self.arguments[argument] for argument in sorted(self.arguments)),
            *filter(None, [self.t2, self.t1, self.lifetime]),
        ]


@dataclass(frozen=True)
class SignalModel:
    """Compartments and parameters are in an order of their own, whatever that of the file."""

    name: str
    description: str
    scaling: str  # "b0": each echo time is divided by its b0s. "s0": S0 is fitted, and the b0s are data
    compartments: tuple[Compartment, ...]
    fraction_parameters: tuple[Parameter, ...]  # one for each compartment
    parameters: tuple[Parameter, ...]  # the other scalars that have a map, even if `--fix` holds them
    constant_parameters: tuple[Parameter, ...]
    main_map: str
    source: str = ""  # the paper to cite
    is_log_linear: bool = False  # one ball, fitted as a line through the logarithm of the signal
    is_powder_average: bool = False  # it describes only the mean of each shell
    b_range: tuple[float, float] | None = None

    def __getitem__(self, name: str) -> Parameter:
        return self.all_parameters[name]

    @property
    def all_parameters(self) -> dict[str, Parameter]:
        return {p.name: p for p in self.fraction_parameters + self.parameters + self.constant_parameters}

    @property
    def fractions(self) -> tuple[str, ...]:
        return tuple(compartment.fraction for compartment in self.compartments)

    @property
    def scalars(self) -> tuple[str, ...]:
        return self.fractions + tuple(parameter.name for parameter in self.parameters)

    @property
    def constants(self) -> dict[str, float]:
        return {parameter.name: parameter.low for parameter in self.constant_parameters}

    def with_constants(self, values: Mapping[str, Value]) -> dict[str, Value]:
        return {**self.constants, **values}

    @property
    def bounded_fraction(self) -> Parameter | None:
        """At most one fraction has other bounds than 0 and 1."""
        return next((p for p in self.fraction_parameters if (p.low, p.high) != (0, 1)), None)

    @property
    def bounds(self) -> dict[str, tuple[float, float]]:
        """Of the scalars that have a map."""
        return {name: (self[name].low, self[name].high) for name in self.scalars if self[name].has_map}

    def extremes(self, name: str) -> tuple[float, float]:
        """The lowest and highest value in the parameter's own unit, also if its bounds are shares of another."""
        parameter = self[name]
        low, high = self.extremes(parameter.share_of) if parameter.share_of else (1, 1)
        return parameter.low * low, parameter.high * high

    @property
    def free(self) -> tuple[str, ...]:
        return tuple(name for name, (low, high) in self.bounds.items() if low < high)

    def free_in(self, compartment: Compartment) -> list[Parameter]:
        return [self[name] for name in dict.fromkeys(compartment.parameter_names) if self[name].is_free]

    def fraction_holding(self, name: str) -> str | None:
        """The fraction of the one compartment that has this parameter. If it is small, that means little."""
        holders = [compartment.fraction for compartment in self.compartments if name in compartment.parameter_names]
        return holders[0] if len(holders) == 1 and holders[0] in self.free else None

    @property
    def fits_s0(self) -> bool:
        return self.scaling == "s0"

    @property
    def has_axis(self) -> bool:
        return any(compartment.shape.is_oriented for compartment in self.compartments)

    @property
    def may_be_oblate(self) -> bool:
        """Whether diffusion can be slower along the axis than across it."""
        for compartment in (one for one in self.compartments if "transverse" in one.arguments):
            parallel, transverse = compartment.arguments["parallel"], compartment.arguments["transverse"]
            if self[transverse].share_of != parallel and self.extremes(transverse)[1] > self.extremes(parallel)[0]:
                return True
        return False

    @property
    def needs_timings(self) -> bool:
        return any(compartment.shape.is_restricted or compartment.lifetime for compartment in self.compartments)

    @property
    def has_t1(self) -> bool:
        return any(compartment.t1 for compartment in self.compartments)

    @property
    def exchange(self) -> tuple[Compartment, Compartment] | None:
        """The compartment whose water has a lifetime, and the one that it passes to."""
        pairs = ((one, other) for one in self.compartments for other in self.compartments)
        return next((pair for pair in pairs if pair[0].exchanges_with == pair[1].fraction), None)

    @property
    def has_relaxation(self) -> bool:
        return any(compartment.t2 or compartment.t1 for compartment in self.compartments)

    @property
    def needs_one_gain(self) -> bool:
        """Whether the brightness of one series beside another is data."""
        return self.fits_s0 and self.has_relaxation

    def undivided(self) -> "SignalModel":
        """With the decay of its T2 and T1 left in its signal, even if it is fitted to divided signals."""
        return replace(self, scaling="s0") if self.has_relaxation else self

    @property
    def cells(self) -> Compartment | None:
        """The compartment with a radius, if there is just one."""
        found = [compartment for compartment in self.compartments if "radius" in compartment.arguments]
        return found[0] if len(found) == 1 else None

    def is_blood(self, compartment: Compartment) -> bool:
        """Whether it is faster than water can diffuse, over most of its range."""
        name = compartment.arguments.get("diffusivity")
        return bool(name and not compartment.shape.is_restricted and sum(self.extremes(name)) / 2 > FASTEST_WATER)

    @property
    def slow_and_fast(self) -> tuple[Compartment, Compartment] | None:
        """The two, if the model is S0 times two exponentials in b whose ranges do not overlap."""
        if (
            not self.fits_s0
            or any(c.options for c in self.compartments)
            or [c.shape_name for c in self.compartments] != ["ball"] * 2
        ):
            return None
        slow, fast = self.compartments
        slow_rate, fast_rate = (self[compartment.arguments["diffusivity"]] for compartment in (slow, fast))
        is_plain = not slow_rate.share_of and not fast_rate.share_of and self.bounded_fraction != self[slow.fraction]
        return (slow, fast) if is_plain and slow_rate.high <= fast_rate.low else None

    @property
    def unknowns(self) -> int:
        """The fractions sum to 1, so one of them is not free."""
        fractions = sum(parameter.is_free for parameter in self.fraction_parameters) - 1
        return fractions + sum(p.is_free for p in self.parameters) + self.fits_s0 + 2 * self.has_axis

    @property
    def deviations(self) -> tuple[str, ...]:
        """The names of the SD maps."""
        return tuple(f"{name}sd" for name in self.free)

    @property
    def maps(self) -> tuple[str, ...]:
        """Those that every fitter makes."""
        names = list(self.bounds)
        if self.fits_s0:
            names.append("s0")
        if self.has_axis:
            names += ["theta", "phi", "axis"]
        if self.cells:
            names.append("cellularity")
        if not self.is_log_linear:
            names.append("unexplained")
        return (*names, "chi2", "bic")

    def quantity(self, name: str) -> Quantity:
        """Of any of the maps."""
        if name in OTHER_MAPS:
            return OTHER_MAPS[name]
        if name in self.all_parameters:
            parameter = self[name]
            return Quantity(
                parameter.description, parameter.kind.unit, parameter.display or (0, self.extremes(name)[1])
            )
        of = self.quantity(name.removesuffix("sd"))
        return Quantity(f"{of.description}: standard deviation", of.unit, (0, of.display[1] / 4))

    def summary(self) -> dict[str, Any]:
        """For readers of sidecars. Format 1 stored only this, which is enough for built-in models."""
        described: dict[str, Any] = {"Name": self.name, "Compartments": {}, "Constants": {}, "Bounds": {}}
        if not self.is_log_linear:
            described["Compartments"] = {one.fraction: one.shape_name for one in self.compartments}
            described["Constants"] = self.constants | {n: low for n, (low, high) in self.bounds.items() if low == high}
            described["Bounds"] = {name: [self[name].low, self[name].share_of or self[name].high] for name in self.free}
        return described | ({"BRange": list(self.b_range)} if self.b_range else {})

    def physics(self) -> dict[str, Any]:
        """What else shapes a fit, beside the summary: which parameter is which argument, the scaling and the priors."""
        return {
            "scaling": self.scaling,
            "arguments": {one.fraction: one.arguments | {"t2": None} | one.options for one in self.compartments},
            "outputs": {p.name: p.on_log_scale for p in self.parameters},
            "fractions": {p.name: [p.low, p.high, p.has_map] for p in self.fraction_parameters},
        } | ({"powder average": True} if self.is_powder_average else {})
