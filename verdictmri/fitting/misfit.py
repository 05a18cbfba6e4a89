"""How well a fit explains its voxels."""

import math
from itertools import combinations_with_replacement

import torch
from scipy.special import chdtri
from torch import Tensor

from verdictmri.fitting.small_systems import solve_positive
from verdictmri.models.noise import SMALLEST_NOISE
from verdictmri.models.normalisation import B0Sharing, Voxels
from verdictmri.models.rice import lift_of_signal

_NEGLIGIBLE_MISFIT = 0.02  # of S0


class Misfit:
    """The differences between expected and measured magnitudes, in units of their noise."""

    def __init__(self, voxels: Voxels, predicted: Tensor, b0s: B0Sharing | None = None) -> None:
        """`b0s` says which volumes share the noise of the b0s that they were divided by."""
        power, floor2 = predicted.T.square().add_(1e-24), voxels.floor.T.square()
        lift = lift_of_signal(power, floor2)
        self._gap = power.addcmul_(floor2, lift).sqrt_().sub_(voxels.signal.T)
        # Near the floor, a magnitude varies less than its scatter.
        self._weight = (2 - lift).sqrt_().mul_(voxels.noise.T).clamp_min_(SMALLEST_NOISE).reciprocal_()
        self._b0s = b0s
        if b0s:
            self._along_b0 = self._weight * voxels.signal.T
            variance = voxels.b0_noise.T[b0s.first_volumes].square_().div_(b0s.counts[:, None])
            # A b0's noise moves its volumes together. Sherman and Morrison's formula inverts that: (echoes, voxels).
            self._b0_share = variance / (1 + variance * (b0s.members @ self._along_b0.square()))

    def chi2(self) -> Tensor:
        residuals = self._gap * self._weight
        if not self._b0s:
            return residuals.square_().sum(0)
        shared = (self._b0s.members @ (residuals * self._along_b0)).square_()
        shared *= self._b0_share
        return (residuals.square_().sum(0) - shared.sum(0)).clamp_min_(0)

    def products(self, changes: list[Tensor]) -> Tensor:
        """xᵀC⁻¹y for some changes of the signal, (voxels, volumes), and last the residual: (n + 1, n + 1, voxels)."""
        rows = [change.T * self._weight for change in changes] + [self._gap * self._weight]
        products = self._gap.new_empty(len(rows), len(rows), self._gap.shape[1])
        if self._b0s:
            share = self._b0_share.sqrt()
            shared = [(self._b0s.members @ (row * self._along_b0)).mul_(share) for row in rows]
        for i, j in combinations_with_replacement(range(len(rows)), 2):
            products[i, j] = torch.linalg.vecdot(rows[i], rows[j], dim=0)
            if self._b0s:
                products[i, j] -= torch.linalg.vecdot(shared[i], shared[j], dim=0)
            products[j, i] = products[i, j]
        return products

    def chi2_after(self, changes: list[Tensor], size: float) -> Tensor:
        """What is left once amounts of about this size of those changes are allowed."""
        products = self.products(changes).double()
        products.diagonal()[:, :-1].mul_(1.00001).add_(size**-2)
        removed = (products[:-1, -1] * solve_positive(products[:-1, :-1], products[:-1, -1])).sum(0)
        return (products[-1, -1] - removed).clamp_min_(0).to(self._gap)


def goodness_of_fit(chi2: Tensor, volumes: int, unknowns: int) -> dict[str, Tensor]:
    """χ² per degree of freedom, and the Bayesian information criterion χ² + k ln n."""
    return {"chi2": chi2 / max(volumes - unknowns, 1), "bic": chi2 + unknowns * math.log(volumes)}


def highest_explained_misfit(sigma: Tensor, measurements: int, unknowns: int) -> Tensor:
    """The reduced misfit above which a voxel is flagged; `sigma` is (voxels, volumes), in units of S0.

    It is twice what noise passes in one voxel of 1,000, since σ is an estimate. It rises where the noise is so low that
    a negligible misfit would pass it.
    """
    freedom = max(measurements - unknowns, 1)
    precision = sigma.clamp_min(SMALLEST_NOISE).reciprocal_().square_().sum(1) / measurements
    return 2 * chdtri(freedom, 1e-3) / freedom * (1 + _NEGLIGIBLE_MISFIT**2 * precision)


def has_dropouts(measured: Tensor, predicted: Tensor, sigma: Tensor) -> Tensor:
    """Whether each voxel has a zero or negative value that neither noise nor its usual misfit accounts for."""
    gap = predicted.T - measured.T
    largest = torch.where((measured.T <= 0) & (gap > 6 * sigma.T.clamp_min(0.01)), gap, 0).amax(0)
    # The usual misfit is 1.5 times the median gap. Counting the gaps below a limit is faster than sorting them.
    return (gap.abs_() < largest / (6 * 1.5)).sum(0) >= len(gap) / 2
