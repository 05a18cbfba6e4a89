"""What every architecture is, and the layers that several share."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from inspect import signature
from itertools import pairwise
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from verdictmri.errors import InputError
from verdictmri.networks.recipe import ARCHITECTURES, SCAN_TRAINED

MAX_SIZE, MAX_WEIGHTS = 1024, 20_000_000
ACTIVATIONS = {"relu": nn.ReLU, "silu": nn.SiLU, "elu": nn.ELU}


class Tuning(NamedTuple):
    """How the default recipe trains an architecture."""

    settings: dict[str, Any]  # where it departs from the paper
    steps: int
    batch: int = 384
    learning_rate: float = 6e-3
    components: int = 64  # the most principal components of the inputs that are kept
    samples_per_step: int = 90  # that are simulated; far fewer than a batch, so each is seen several times


class Body(nn.Module):
    """Built as `Body(inputs, outputs, **settings)`, where the defaults of the settings are the paper's."""

    tuning: ClassVar[Tuning]
    is_plain_dense: ClassVar[bool] = False  # only linear layers and activations, which `gradients.as_fused_code` needs

    def loss(self, inputs: Tensor, targets: Tensor) -> Tensor:
        """Each sample's, or their mean."""
        return (self(inputs) - targets).square().mean(1)


class _NoInitialValues(TorchFunctionMode):
    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_filling = getattr(function, "__module__", None) == nn.init.__name__
        return kwargs["tensor"] if is_filling else function(*args, **kwargs or {})


@contextmanager
def without_weights() -> Iterator[None]:
    """Layers made here have only shapes. They are not even given initial values, for which torch would load SymPy."""
    with torch.device("meta"), _NoInitialValues():
        yield


def body_class(architecture: str) -> type[Body]:
    module = "ivim_net" if architecture in SCAN_TRAINED else architecture
    return getattr(import_module(f"{__package__}.{module}"), (ARCHITECTURES | SCAN_TRAINED)[architecture])


def complete_settings(architecture: str, given: dict[str, Any]) -> dict[str, Any]:
    """Every setting of the architecture: those given, checked and converted from text, and the paper's for the rest."""
    kind = body_class(architecture)
    settings = {name: p.default for name, p in signature(kind).parameters.items() if p.default is not p.empty}
    try:
        for name, value in given.items():
            if name not in settings:
                raise ValueError(f"its settings are {', '.join(settings) or 'none'}")
            wanted = type(settings[name])
            settings[name] = {"true": True, "false": False}[str(value).lower()] if wanted is bool else wanted(value)
            minimum = 1 if wanted is int else 0
            if wanted in (int, float) and not minimum <= settings[name] <= MAX_SIZE:
                raise ValueError(f"{name} must be {minimum} to {MAX_SIZE}")
        with without_weights():
            if sum(weight.numel() for weight in kind(64, 8, **settings).parameters()) > MAX_WEIGHTS:
                raise ValueError(f"it would have more than {MAX_WEIGHTS:,} weights")
    except (ValueError, KeyError, AssertionError) as error:
        cause = f"{error} is not one of the choices" if isinstance(error, KeyError) else error
        raise InputError(f"{architecture} cannot be built with {given}: {cause}.") from error
    return settings


def hidden_layers(widths: Sequence[int], activation: str, dropout: float = 0.0) -> nn.Sequential:
    """Linear layers from each width to the next, each with its activation and dropout."""
    layers = nn.Sequential()
    for before, after in pairwise(widths):
        layers.extend([nn.Linear(before, after), ACTIVATIONS[activation](inplace=True)])
        if dropout:
            layers.append(nn.Dropout(dropout))
    return layers


def perceptron(widths: Sequence[int], activation: str, dropout: float = 0.0) -> nn.Sequential:
    """The same, but the last layer is purely linear."""
    return hidden_layers(widths[:-1], activation, dropout).append(nn.Linear(widths[-2], widths[-1]))
