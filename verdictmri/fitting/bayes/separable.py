"""The form of the models whose posterior can be integrated, with one value for each shell:

    S = V + m (A(t₁) + c (B(t₂) − A(t₁)) − V)

A and B are two compartments, with scalars at the positions t₁ and t₂ between their bounds, and c is B's share of the
two. With a third compartment V, m is 1 less its fraction. Without one, V is 0, and m is S0 or simply 1.
"""

import math
from dataclasses import replace

import numpy as np
from numpy.polynomial import chebyshev
from torch import Tensor

from verdictmri.acquisition.protocol import Protocol
from verdictmri.fitting.suitability import steady_compartment
from verdictmri.models.equation import SignalEquation
from verdictmri.models.interpolation import chebyshev_coefficients
from verdictmri.models.signal_model import Compartment, SignalModel

_NODES, _ERROR = 256, 2e-6  # of the series


class Atom:
    """A compartment's signal in each shell, against the position of its one scalar."""

    def __init__(self, equation: SignalEquation, compartment: Compartment) -> None:
        self._equation, self.compartment, model = equation, compartment, equation.model
        free = model.free_in(compartment)
        self.parameter = free[0] if free else None
        self.held = {p.name: p.low for p in model.parameters if not p.is_free}

    def __call__(self, position: Tensor) -> Tensor:
        """From (n,) to (n, shells)."""
        values = {name: position.new_tensor([value]) for name, value in self.held.items()}
        if self.parameter:
            values[self.parameter.name] = self.parameter.at(position)
        return self._equation.of_compartment(self.compartment, values).expand(len(position), -1)


class Separable:
    def __init__(self, model: SignalModel, protocol: Protocol, like: Tensor) -> None:
        self.steady = steady_compartment(model)
        nominal_b = np.array([shell.b for shell in protocol.shells])
        one_each = protocol.select(np.array([shell.volumes[0] for shell in protocol.shells]))
        equation = SignalEquation(model, replace(one_each, bvals=nominal_b, stated_bvals=nominal_b), like)
        self.first, self.second = (Atom(equation, one) for one in model.compartments if one is not self.steady)
        self.offset = like.new_zeros(1, len(nominal_b))
        self.scale_bounds = (0.0, math.inf) if model.fits_s0 else (1.0, 1.0)
        if self.steady:
            self.offset = Atom(equation, self.steady)(like.new_zeros(1))
            self.scale_bounds = (1 - model[self.steady.fraction].high, 1 - model[self.steady.fraction].low)
        share = model[self.second.compartment.fraction]
        self.share_bounds = (share.low, share.high)

    def series(self) -> np.ndarray:
        """Chebyshev's, over the positions of c, t₁ and t₂: for each shell's signal less V, and last for the value."""
        x = chebyshev.chebpts1(_NODES)
        positions, (low, high) = self.offset.new_tensor((x + 1) / 2), self.share_bounds
        curves = self.offset.new_zeros(3, _NODES, self.offset.shape[1] + 1)
        curves[0, :, -1] = low + positions * (high - low)
        for curve, atom in zip(curves[1:], (self.first, self.second), strict=True):
            curve[:, :-1] = atom(positions) - self.offset
            curve[:, -1] = atom.parameter.at(positions) if atom.parameter else positions
        series = chebyshev_coefficients(curves.numpy())
        needed = np.abs(series) > _ERROR * np.abs(series).max(axis=1, keepdims=True).clip(min=1)
        return np.ascontiguousarray(series[:, : np.flatnonzero(needed.any(axis=(0, 2))).max() + 1].mT, np.float32)
