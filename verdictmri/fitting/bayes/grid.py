"""Posterior estimates for isotropic models, from the marginals that integration.py finds."""

import math
from abc import abstractmethod
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from verdictmri.acquisition.protocol import Protocol
from verdictmri.fitting.base import CompartmentFitter
from verdictmri.fitting.bayes import integration
from verdictmri.fitting.bayes.separable import Separable
from verdictmri.fitting.compiled.lanes import WIDTH, new_rows
from verdictmri.fitting.compiled.store import compile_function
from verdictmri.models.equation import Values
from verdictmri.models.normalisation import Voxels
from verdictmri.models.signal_model import SignalModel


class Marginal(NamedTuple):
    """Along c or a scalar. All are (blocks, nodes, the voxels of a block)."""

    widths: Tensor  # of the cells, which span 0 to 1
    values: Tensor
    mass: Tensor
    scale: Tensor  # along c, the mass times the mean of m
    scale_squared: Tensor


class GridPosterior(CompartmentFitter):
    passes: list[tuple[int, int, int]]  # the nodes along c, t₁ and t₂, where they are free

    def __init__(self, model: SignalModel, protocol: Protocol) -> None:
        super().__init__(model, protocol, torch.zeros((), dtype=torch.float32))
        self.form = Separable(model, self.normaliser.weighted, self.like.double())
        low, high = self.form.share_bounds
        self._free = [low < high, bool(self.form.first.parameter), bool(self.form.second.parameter)]
        self._series = self.form.series()
        self._integrate = compile_function(integration.integrate, integration.INTEGRATE)

    def chunk_size(self) -> int:
        return min(super().chunk_size(), 2048)

    def estimate(self, voxels: Voxels) -> Values:
        signal, weight, scatter = self.data(voxels)
        (count, shells), room = signal.shape, int(np.max(self.passes)) + 1
        passes = np.where(self._free, np.array(self.passes, np.int64), 1)
        grids = _room(math.ceil(count / WIDTH), 3, integration.FIELDS, room)
        low, high = self.form.scale_bounds
        self._integrate(
            torch.cat([(signal * weight).T, weight.T, scatter[None]]).float().contiguous().numpy(),
            passes,
            self._series,
            self.log_priors().astype(np.float32),
            np.array([min(low, high - 1e-4), high, self.equation.volumes * self.model.fits_s0], np.float32),
            _room(2, room * shells),
            _room(integration.SPARE, room),
            _room(2 * shells + 1),
            grids,
        )
        marginals = [
            Marginal(
                axis[:, integration.EDGE, : nodes + 1].diff(dim=1),
                *axis[:, integration.VALUE : integration.SCALE_SQUARED + 1, :nodes].unbind(1),
            )
            for axis, nodes in zip(torch.from_numpy(grids).unbind(1), passes[-1], strict=True)
        ]
        held = {name: self.like.new_full((count,), value) for name, value in self.form.first.held.items()}
        return held | {name: value.flatten()[:count] for name, value in self.summarise(marginals).items()}

    @abstractmethod
    def data(self, voxels: Voxels) -> tuple[Tensor, Tensor, Tensor]:
        """Each shell's signal less V and its weight, (voxels, shells), and the cost that no fit removes."""

    @abstractmethod
    def log_priors(self) -> np.ndarray:
        """For each axis, the factors of ln v, ln(1 − v) and (ln v)² in the log density by position."""

    @abstractmethod
    def summarise(self, marginals: list[Marginal]) -> Values: ...


def _room(*shape: int) -> np.ndarray:
    return new_rows(math.prod(shape)).reshape(*shape, WIDTH)


def mean_and_sd(marginal: Marginal) -> tuple[Tensor, Tensor]:
    mean = (marginal.mass * marginal.values).sum(1)
    return mean, (marginal.values - mean[:, None]).square_().mul_(marginal.mass).sum(1).sqrt_()
