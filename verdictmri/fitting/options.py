"""How to fit: the options that the command line and the Python API share."""

from dataclasses import dataclass
from math import isfinite
from pathlib import Path
from typing import Any

from verdictmri.errors import InputError
from verdictmri.networks.recipe import Recipe
from verdictmri.physics.models import SIGNAL_MODELS, SignalModel

METHODS = ("dl", "nlls")
SOLVERS = ("batched", "scipy")
NOISE_MODELS = ("rician", "gaussian")
# The rows that `benchmark` can put beside the networks.
CLASSICAL_FITTERS: dict[str, dict[str, Any]] = {
    "nlls": {"method": "nlls"},
    "nllsgaussian": {"method": "nlls", "noise_model": "gaussian"},
    "nllsscipy": {"method": "nlls", "solver": "scipy"},
}


@dataclass(frozen=True)
class FitOptions:
    method: str
    signal_model: str | None = None
    model: str | None = None  # by default that in `weights`, else the ResNet
    weights: Path | None = None
    solver: str = "batched"
    noise_model: str = "rician"
    sigma: tuple[float, ...] = ()  # none: estimate it; one: for all series; else one per series
    device: str = "auto"
    nprocs: int | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        choices = {"method": METHODS, "solver": SOLVERS, "noise_model": NOISE_MODELS}
        for name, allowed in (choices | ({"signal_model": SIGNAL_MODELS} if self.signal_model else {})).items():
            if getattr(self, name) not in allowed:
                raise InputError(f"There is no {name} '{getattr(self, name)}'. Choose from: {', '.join(allowed)}.")
        _ = self.recipe  # which checks the network's name
        if not all(isfinite(sigma) and sigma >= 0 for sigma in self.sigma):
            raise InputError(f"sigma is {self.sigma}. Give the noise's standard deviation, in the units of the image.")
        if self.nprocs is not None and self.nprocs < 1:
            raise InputError(f"nprocs is {self.nprocs}. Give 1 or more.")
        if self.method == "dl" and self.signal_model and not SIGNAL_MODELS[self.signal_model].is_verdict:
            raise InputError(f"{self.signal_model} has an exact solution, so no network is trained for it. Use nlls.")
        if self.method == "dl" and (self.solver, self.noise_model) != (SOLVERS[0], NOISE_MODELS[0]):
            raise InputError("solver and noise_model are options of the method nlls, but the method is dl.")
        if self.method != "dl" and self.weights:
            raise InputError(f"weights is an option of the method dl, but the method is {self.method}.")

    @property
    def recipe(self) -> Recipe:
        return Recipe(self.model or Recipe.network, self.seed)

    @property
    def label(self) -> str:
        """The `desc` of the maps' file names."""
        return self.recipe.architecture if self.method == "dl" else "nlls" + "scipy" * (self.solver == "scipy")

    def maps(self, model: SignalModel) -> tuple[str, ...]:
        return model.maps + model.deviations * (self.method == "dl")

    def describe(self) -> dict[str, Any]:
        """The options that shape the result, for sidecars."""
        if self.method == "dl":
            return {"Method": "dl", "Network": self.recipe.network} | ({} if self.weights else {"Seed": self.seed})
        if self.signal_model == "adc":
            return {"Method": "nlls", "Solver": "log-linear"}
        return {"Method": "nlls", "Solver": self.solver, "NoiseModel": self.noise_model}
