"""The least-squares objective that both solvers minimise."""

from typing import NamedTuple

import torch
from torch import Tensor

from verdictmri.fitting.coordinates import Coordinates
from verdictmri.physics.equation import SignalEquation, Tangents
from verdictmri.physics.noise import SMALLEST_NOISE, with_noise_floor
from verdictmri.physics.normalisation import Voxels


class Targets(NamedTuple):
    """What is fitted. The first three are (voxels, volumes)."""

    signal: Tensor
    floor: Tensor  # the noise floor added to predictions
    weight: Tensor
    frames: Tensor  # (voxels, 3, 3), see Coordinates

    def take(self, index: Tensor) -> "Targets":
        return Targets(*(part.index_select(0, index) for part in self))


class Objective:
    """Σ w²(√(S² + floor²) − y)². Rician: floor = σ and w = 1/σ. Gaussian: floor = 0 and w = 1."""

    def __init__(self, equation: SignalEquation, noise_model: str) -> None:
        self.equation = equation
        self.coordinates = Coordinates(equation.model)
        self.noise_model = noise_model

    def floor_and_weight(self, voxels: Voxels) -> tuple[Tensor, Tensor]:
        # A floor that is not quite zero keeps the derivative of √(S² + floor²) finite where S underflows.
        if self.noise_model == "gaussian":
            return torch.full_like(voxels.noise, 1e-12), torch.ones_like(voxels.noise)
        return voxels.noise.clamp_min(1e-12), voxels.noise.clamp_min(SMALLEST_NOISE).reciprocal()

    def residuals(self, points: Tensor, targets: Targets) -> Tensor:
        signal = self.equation(self.coordinates.values(points, targets.frames))
        return with_noise_floor(signal, targets.floor).sub_(targets.signal).mul_(targets.weight)

    def linearised(self, points: Tensor, targets: Targets) -> Tensor:
        """The Jacobian of the residuals, with the residuals as a last row: (unknowns + 1, voxels, volumes)."""
        tangents: Tangents = {}
        values = self.coordinates.values(points, targets.frames, tangents)
        rows = points.new_empty(points.shape[1] + 1, *targets.signal.shape)
        signal = self.equation.with_jacobian(values, tangents, rows[:-1])
        predicted = with_noise_floor(signal, targets.floor)
        rows[:-1].mul_(signal.div_(predicted).mul_(targets.weight))
        torch.mul(predicted.sub_(targets.signal), targets.weight, out=rows[-1])
        return rows
