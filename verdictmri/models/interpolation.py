"""A shape's table for one protocol, as a Chebyshev series: the logarithm of the value against that of the variable."""

from dataclasses import dataclass
from itertools import product

import numpy as np
from numpy.polynomial import chebyshev

from verdictmri.acquisition.protocol import Protocol
from verdictmri.models.parameters import Value
from verdictmri.models.shapes.base import Weighting
from verdictmri.models.signal_model import Compartment, SignalModel

_NODES = 64


@dataclass(frozen=True, eq=False)
class Series:
    low: float
    high: float
    coefficients: np.ndarray  # (volumes, terms)

    @classmethod
    def of(cls, model: SignalModel, compartment: Compartment, protocol: Protocol, error: float) -> "Series | None":
        """Over all that the model's bounds allow, to this relative error. None for a shape without a table."""
        if not (table := compartment.shape.table):
            return None
        low, high = np.clip(_range_of_variable(model, compartment), *table.limits).tolist()
        nodes = chebyshev.chebpts1(_NODES if low < high else 1)
        variable = low * (high / low) ** ((nodes + 1) / 2)
        coefficients = chebyshev_coefficients(np.log(table.values(variable[:, None], protocol)))
        terms = 1 + np.flatnonzero(np.abs(coefficients).max(axis=1) > error).max(initial=0)
        return cls(low, high, coefficients[:terms].T)

    @property
    def is_constant(self) -> bool:
        return self.coefficients.shape[1] == 1

    def position(self, variable: Value) -> Value:
        """From −1 to 1."""
        start, width = float(np.log(self.low)), float(np.log(self.high / self.low))
        return (variable.clamp(self.low, self.high).log() - start) * (2 / width) - 1


def _range_of_variable(model: SignalModel, compartment: Compartment) -> tuple[float, float]:
    """What the shape's equation looks up at the corners of its bounds."""
    import torch

    looked_up: list[float] = []

    def note(variable: float) -> Value:
        looked_up.append(variable)
        return 1.0

    for corner in product(*map(model.extremes, compartment.arguments.values())):
        arguments = dict(zip(compartment.arguments, corner, strict=True))
        compartment.shape.signal(Weighting(torch.ones(()), torch.ones(()), note), **arguments)
    return min(looked_up), max(looked_up)


def chebyshev_coefficients(values: np.ndarray) -> np.ndarray:
    """From curves at the points of `chebpts1`, (..., points, curves), to (..., terms, curves)."""
    count = values.shape[-2]
    factors = np.r_[1, np.full(count - 1, 2)][:, None] / count
    return factors * (chebyshev.chebvander(chebyshev.chebpts1(count), count - 1).T @ values)
