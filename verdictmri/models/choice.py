"""A signal model as the user chose it: by name, file or protocol, with its own constants, bounds and range of b."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from verdictmri.acquisition.protocol import Protocol
from verdictmri.errors import InputError, listing
from verdictmri.models import builtin
from verdictmri.models.model_file import content_of, model_from, read_model, require_consistent, with_bounds
from verdictmri.models.parameters import Parameter
from verdictmri.models.signal_model import SignalModel

_NO_HIGHEST_B = 1e9  # stands for infinity, which JSON cannot hold


def load_model(source: str | os.PathLike[str]) -> SignalModel:
    """A built-in model by its name, or the model in a file."""
    if source in builtin.NAMES:
        return builtin.load(source)
    if not os.path.lexists(source):
        raise InputError(
            f"There is no signal model '{source}'. Give a file, or choose from: {', '.join(builtin.NAMES)}."
        )
    return read_model(Path(source))


@dataclass(frozen=True)
class ModelChoice:
    model: SignalModel | None = None  # by default, the one that suits the protocol's gradients
    fix: Mapping[str, float] = field(default_factory=dict)
    bounds: Mapping[str, tuple[float, float]] = field(default_factory=dict)
    b_range: tuple[float, float] | None = None

    def __post_init__(self) -> None:
        if both := self.fix.keys() & self.bounds.keys():
            raise InputError(f"{listing(both)} is both fixed and given bounds. Choose one.")
        if self.b_range and not 0 <= self.b_range[0] < self.b_range[1]:
            raise InputError(f"The range of b is {self.b_range}. Give the lowest and the highest b, in s/mm².")

    def model_for(self, protocol: Protocol) -> SignalModel:
        usual = builtin.WITH_AXIS if protocol.supports_axis else builtin.WITHOUT_AXIS
        return self.applied_to(self.model or builtin.load(builtin.OSCILLATING if protocol.oscillates else usual))

    def applied_to(self, model: SignalModel) -> SignalModel:
        """`fix` holds a parameter, which keeps its map. `bounds` on a constant frees it."""
        changed = {}
        for name, (low, high) in ({key: (value, value) for key, value in self.fix.items()} | dict(self.bounds)).items():
            parameter = _changed(model, name, float(low), float(high))
            changed[parameter.name] = parameter
        every = model.all_parameters | changed
        for name, parameter in every.items():
            if parameter.below and parameter.high > (limit := every[parameter.below].low):
                if name in changed:
                    raise InputError(
                        f"{name} reaches {parameter.high:g} and {parameter.below} starts at {limit:g}. "
                        f"{parameter.below} must be the larger."
                    )
                every[name] = replace(parameter, low=min(parameter.low, limit), high=limit)
        names = dict.fromkeys(name for compartment in model.compartments for name in compartment.parameter_names)
        constants = [name for name in names if name in model.constants and not every[name].is_free]
        model = replace(
            model,
            fraction_parameters=tuple(every[name] for name in model.fractions),
            parameters=tuple(every[name] for name in names if name not in constants),
            constant_parameters=tuple(every[name] for name in constants),
            b_range=self.b_range and (float(self.b_range[0]), min(float(self.b_range[1]), _NO_HIGHEST_B)),
        )
        require_consistent(model)
        return model


def _changed(model: SignalModel, name: str, low: float, high: float) -> Parameter:
    allowed = {key.lower(): p for key, p in model.all_parameters.items() if p.has_map and not model.is_log_linear}
    if not (parameter := allowed.get(name.lower())):
        known = listing((one.name for one in allowed.values()), 30) or "none"
        raise InputError(f"{model.name} has no '{name}' that can be fixed or bounded. It has: {known}.")
    parameter = with_bounds(parameter, low, high)
    if parameter.share_of and high:
        raise InputError(
            f"{name} cannot be {high:g}: it is bounded by {parameter.share_of}, and can only be fixed at 0."
        )
    return replace(parameter, share_of=None, on_log_scale=parameter.on_log_scale and parameter.low > 0)


def describe_model(model: SignalModel) -> dict[str, Any]:
    """The whole model, as it is written into sidecars, weights and priors."""
    return model.summary() | {"Definition": content_of(model)}


def described_model(description: Mapping[str, Any]) -> SignalModel:
    """The reverse of `describe_model`. Format 1 has no definition, and knew only built-in models."""
    b_range = description.get("BRange")
    if "Definition" in description:
        return ModelChoice(b_range=b_range).applied_to(model_from(description["Definition"]))
    if description.get("Name") not in builtin.NAMES:
        raise InputError(f"its signal model {description.get('Name')!r} is not defined in it")
    model = builtin.load(description["Name"])
    usual = model.summary()["Bounds"]
    bounds = {name: tuple(pair) for name, pair in description["Bounds"].items() if pair != usual.get(name)}
    return ModelChoice(None, description["Constants"], bounds, b_range).applied_to(model)


def model_differences(first: SignalModel, second: SignalModel) -> list[tuple[str, Any, Any]]:
    """What would make their fits differ, with its value in each. Descriptions and display ranges do not."""
    ours, theirs = (model.summary() | model.physics() for model in (first, second))
    words = {"Name": "signal model", "BRange": "range of b", "outputs": "parameters and log scales"}
    keys = dict.fromkeys([*ours, *theirs])
    return [
        (words.get(key, key.lower()), ours.get(key), theirs.get(key))
        for key in keys
        if ours.get(key) != theirs.get(key)
    ]
