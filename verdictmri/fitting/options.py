"""How to fit: the options that the command line and the Python API share."""

import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from verdictmri.errors import InputError, listing
from verdictmri.fitting.suitability import amico_refusal, bayes_refusal
from verdictmri.models import builtin
from verdictmri.models.choice import ModelChoice
from verdictmri.models.signal_model import SignalModel
from verdictmri.networks.recipe import Recipe
from verdictmri.runtime import allotted_cores

# Raised whenever the same inputs and options come to give other maps. Maps of two revisions are never pooled.
REVISION = 4
METHODS = ("dl", "nlls", "amico", "bayes")
SOLVERS = ("batched", "scipy")
NOISE_MODELS = ("rician", "gaussian")
# The rows that `benchmark` can put beside the networks.
CLASSICAL_FITTERS: dict[str, dict[str, Any]] = {
    "nlls": {"method": "nlls"},
    "nllsgaussian": {"method": "nlls", "noise_model": "gaussian"},
    "nllsscipy": {"method": "nlls", "solver": "scipy"},
    "amico": {"method": "amico"},
    "bayes": {"method": "bayes"},
}
_OWN_OPTIONS = {
    "dl": ("network", "weights", "self_supervised"),
    "nlls": ("solver", "noise_model"),
    "bayes": ("priors",),
}


@dataclass(frozen=True)
class FitOptions:
    method: str
    physics: ModelChoice = field(default_factory=ModelChoice)
    network: str | None = None  # by default that in `weights`, else the ResNet
    weights: Path | None = None
    self_supervised: bool = False
    solver: str = "batched"
    noise_model: str = "rician"
    priors: Path | None = None
    device: str = "auto"
    nprocs: int | None = None
    seed: int = 0
    spatial: bool = False
    voxelwise: bool = False
    predicted: bool = False  # the fitted signal is written too
    suffix: str = ""  # the user's own end of the label

    def __post_init__(self) -> None:
        for name, allowed in {"method": METHODS, "solver": SOLVERS, "noise_model": NOISE_MODELS}.items():
            if getattr(self, name) not in allowed:
                raise InputError(f"There is no {name} '{getattr(self, name)}'. Choose from: {', '.join(allowed)}.")
        if self.spatial and self.voxelwise:
            raise InputError("spatial pools neighbours, and voxelwise uses none. Give one of the two.")
        if not re.fullmatch("[A-Za-z0-9]{0,32}", self.suffix):
            raise InputError(f"The label is {self.suffix!r}. Give up to 32 letters and digits, as BIDS asks.")
        if self.nprocs is not None and self.nprocs < 1:
            raise InputError(f"nprocs is {self.nprocs}. Give 1 or more.")
        for method, names in _OWN_OPTIONS.items():
            for name in names if method != self.method else ():
                if getattr(self, name) != getattr(FitOptions, name):
                    shown = "model" if name == "network" else name  # as users know it
                    raise InputError(f"{shown} is an option of the method {method}, but the method is {self.method}.")
        if not self.physics.model and (self.recipe.learns_from_scans or self.method == "amico"):
            usual = builtin.WITHOUT_AXIS if self.method == "amico" else builtin.TWO_EXPONENTIALS
            object.__setattr__(self, "physics", replace(self.physics, model=builtin.load(usual)))
        if self.physics.model:
            self.require_fit(self.physics.applied_to(self.physics.model))

    @property
    def threads(self) -> int:
        return self.nprocs or allotted_cores()

    def refusal(self, model: SignalModel) -> str | None:
        """Why this fitter cannot fit the model."""
        if self.method != "nlls" and model.is_log_linear:
            return "it has an exact solution. Use nlls"
        if self.method == "dl" and self.recipe.learns_from_scans and not model.slow_and_fast:
            return "its outputs are S0 and two exponentials. Use another network, self-supervised if you like"
        if self.priors and not model.slow_and_fast:
            return "only a model of S0 and two exponentials has learned priors. Leave them out"
        if self.method == "amico":
            return amico_refusal(model)
        return bayes_refusal(model) if self.method == "bayes" else None

    def require_fit(self, model: SignalModel) -> None:
        if reason := self.refusal(model):
            able = listing((name for name in builtin.NAMES if not self.refusal(builtin.load(name))), 20)
            fitter = self.recipe.architecture if self.method == "dl" else self.method
            raise InputError(f"{fitter} cannot fit {model.name}: {reason}. It fits the signal models {able}.")

    @property
    def recipe(self) -> Recipe:
        return Recipe(self.network or Recipe.network, self.seed, self_supervised=self.self_supervised)

    @property
    def label(self) -> str:
        """The `desc` of the maps' file names."""
        name = self.recipe.architecture.replace("-", "") if self.method == "dl" else self.method
        if self.solver == "scipy":
            name += "scipy"
        if self.self_supervised and not self.recipe.learns_from_scans:
            name += "ss"
        return name + "spatial" * self.spatial + "voxelwise" * self.voxelwise + self.suffix

    def is_levelled(self, model: SignalModel) -> bool:
        """Whether a fixed prior's pull is taken out. One that is learned from the study is left to act."""
        has_prior = (
            not self.recipe.learns_from_scans if self.method == "dl" else self.method == "bayes" and not model.fits_s0
        )
        return has_prior and not (self.voxelwise or self.spatial)

    def maps(self, model: SignalModel) -> tuple[str, ...]:
        is_self_supervised = self.method == "dl" and self.recipe.self_supervised
        if self.method == "amico" or is_self_supervised or model.is_log_linear:
            return (*model.maps, "sigma")
        return (*model.maps, *model.deviations, "sigma")

    def describe(self, model: SignalModel) -> dict[str, Any]:
        """The options that shape the result, for sidecars."""
        own: dict[str, Any] = {}
        if self.method == "dl":
            own = {"Network": self.recipe.network, "SelfSupervised": self.recipe.self_supervised}
            own |= {} if self.weights and not self.recipe.self_supervised else {"Seed": self.seed}
        elif self.method == "nlls":
            own = (
                {"Solver": self.solver, "NoiseModel": self.noise_model}
                if not model.is_log_linear
                else {"Solver": "log-linear"}
            )
        flags = {"Spatial": self.spatial, "Voxelwise": self.voxelwise}
        return {"Method": self.method} | own | {name: True for name, is_set in flags.items() if is_set}
