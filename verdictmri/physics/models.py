"""Signal models as data. Fitters, the simulator, sidecars and help all read these descriptions."""

from dataclasses import dataclass, field
from math import inf, pi
from typing import TYPE_CHECKING, Any

from verdictmri.errors import InputError

if TYPE_CHECKING:
    from verdictmri.physics.protocol import Protocol

DIFFUSIVITY = "µm²/ms"
DIRECTIONS_FOR_AN_AXIS = 6


@dataclass(frozen=True)
class Quantity:
    """What a map holds."""

    description: str
    unit: str
    display: tuple[float, float]

    def describe(self) -> dict[str, str]:
        return {"Description": self.description, "Units": self.unit}


QUANTITIES = {
    "fic": Quantity("Intracellular signal fraction", "1", (0, 1)),
    "fee": Quantity("Extracellular-extravascular signal fraction", "1", (0, 1)),
    "fvasc": Quantity("Vascular signal fraction", "1", (0, 1)),
    "dic": Quantity("Intracellular diffusivity", DIFFUSIVITY, (0, 3)),
    "radius": Quantity("Cell radius", "µm", (0, 20)),
    "dpar": Quantity("Extracellular diffusivity along the axis", DIFFUSIVITY, (0, 3)),
    "dtra": Quantity("Extracellular diffusivity across the axis", DIFFUSIVITY, (0, 3)),
    "axis": Quantity("Unit vector of the extracellular axis, in scanner RAS+ coordinates", "1", (-1, 1)),
    "theta": Quantity("Azimuth of the axis, from right towards anterior", "rad", (-pi, pi)),
    "phi": Quantity("Angle between the axis and superior", "rad", (0, pi / 2)),
    "cellularity": Quantity("Intracellular fraction over the cube of the cell radius", "1/µm³", (0, 0.005)),
    "chi2": Quantity("Reduced misfit: near 1 where the model explains the signal to within noise", "1", (0, 5)),
    "unexplained": Quantity("1 where chi2 is too high for noise: the maps do not explain the signal", "1", (0, 1)),
    "s0": Quantity("Signal without diffusion weighting", "arbitrary", (0, 0)),
    "adc": Quantity("Apparent diffusion coefficient", DIFFUSIVITY, (0, 3)),
}


def quantity(name: str) -> Quantity:
    if name in QUANTITIES:
        return QUANTITIES[name]
    of = QUANTITIES[name.removesuffix("sd")]
    return Quantity(f"{of.description}: standard deviation of the estimate's error", of.unit, (0, of.display[1] / 3))


@dataclass(frozen=True)
class Parameter:
    """A free scalar other than a fraction."""

    name: str
    low: float
    high: float
    share_of: str | None = None  # the bounds are multiples of this other parameter
    searched_in_log: bool = False


@dataclass(frozen=True)
class Compartment:
    fraction: str
    shape: str  # a key of SHAPES or FIXED_SHAPES in compartments.py
    arguments: tuple[str, ...]  # names of parameters or constants, in the order that the shape takes them


@dataclass(frozen=True)
class SignalModel:
    name: str
    compartments: tuple[Compartment, ...]
    parameters: tuple[Parameter, ...]
    constants: dict[str, float] = field(default_factory=dict)

    @property
    def is_verdict(self) -> bool:
        return bool(self.compartments)

    @property
    def fractions(self) -> tuple[str, ...]:
        return tuple(compartment.fraction for compartment in self.compartments)

    @property
    def scalars(self) -> tuple[str, ...]:
        return self.fractions + tuple(parameter.name for parameter in self.parameters)

    @property
    def deviations(self) -> tuple[str, ...]:
        """The names of the scalars' SD maps."""
        return tuple(f"{name}sd" for name in self.scalars)

    @property
    def has_axis(self) -> bool:
        return any("axis" in compartment.arguments for compartment in self.compartments)

    @property
    def free_scalars(self) -> int:
        """The fractions sum to 1, so one of them is not free."""
        return len(self.scalars) - self.is_verdict

    @property
    def unknowns(self) -> int:
        return self.free_scalars + 2 * self.has_axis

    @property
    def maps(self) -> tuple[str, ...]:
        """Those that every fitter makes."""
        derived = ("theta", "phi", "axis") * self.has_axis + ("cellularity", "unexplained") * self.is_verdict
        return (*self.scalars, *derived, "chi2")

    def describe(self) -> dict[str, Any]:
        """The model as it is written into sidecars and weights."""
        bounds: dict[str, list[float | str]] = {name: [0.0, 1.0] for name in self.fractions}
        bounds |= {p.name: [p.low, p.share_of or p.high] for p in self.parameters if p.high < inf}
        return {
            "Name": self.name,
            "Compartments": {compartment.fraction: compartment.shape for compartment in self.compartments},
            "Constants": dict(self.constants),
            "Bounds": bounds,
        }


_SPHERE = Compartment("fic", "sphere", ("radius", "dic"))
_VESSELS = Compartment("fvasc", "astrosticks", ("dvasc",))

SIGNAL_MODELS = {
    model.name: model
    for model in (
        SignalModel(
            "verdict-brain",
            (_SPHERE, Compartment("fee", "zeppelin", ("dpar", "dtra", "axis")), _VESSELS),
            (
                Parameter("dic", 0.1, 3.0, searched_in_log=True),
                Parameter("radius", 1.0, 20.0),
                Parameter("dpar", 0.1, 3.0),
                Parameter("dtra", 0.0, 1.0, share_of="dpar"),
            ),
            {"dvasc": 40.0},
        ),
        SignalModel(
            "verdict-prostate",
            (_SPHERE, Compartment("fee", "ball", ("dee",)), _VESSELS),
            (Parameter("radius", 0.01, 15.1),),
            {"dic": 2.0, "dee": 2.0, "dvasc": 8.0},
        ),
        SignalModel("adc", (), (Parameter("s0", 0.0, inf), Parameter("adc", -inf, inf))),
    )
}
VERDICT_MODELS = [name for name, model in SIGNAL_MODELS.items() if model.is_verdict]


def supports_axis(protocol: "Protocol") -> bool:
    return any(shell.distinct_directions >= DIRECTIONS_FOR_AN_AXIS for shell in protocol.shells)


def choose_model(name: str | None, protocol: "Protocol") -> SignalModel:
    """The model of that name or, without one, the VERDICT model that suits the protocol's directions."""
    name = name or ("verdict-brain" if supports_axis(protocol) else "verdict-prostate")
    if name not in SIGNAL_MODELS:
        raise InputError(f"There is no signal model '{name}'. Choose from: {', '.join(SIGNAL_MODELS)}.")
    return SIGNAL_MODELS[name]
