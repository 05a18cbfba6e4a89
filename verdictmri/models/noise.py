"""Noise in magnitude images, as every fitter and the training signals take it.

It has two levels. The scatter is the SD of a bright voxel. The floor is the σ of the Rician mean. They are equal for
one excitation; averaging magnitudes, or pooling voxels, lowers only the scatter.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from verdictmri.models.parameters import Value
from verdictmri.models.rice import lift_of_magnitude, lift_of_signal

# Noise below this share of the b0 counts as this much in weights and misfits, so that noise-free data stay finite.
SMALLEST_NOISE = 1e-3
_TINY = 1e-24  # keeps 0/0 away where there is neither signal nor noise


class NoiseLevels(NamedTuple):
    """In the units of the image: (voxels, volumes), or (1, volumes) if they are the same in all voxels."""

    scatter: Tensor
    floor: Tensor | None = None  # None for plain Rician noise, whose floor is its scatter
    # (voxels,): what each is still to be multiplied by. This spares an array the size of the signals.
    scatter_gain: Tensor | None = None
    floor_gain: Tensor | None = None

    def to(self, like: Tensor) -> "NoiseLevels":
        return NoiseLevels(self.scatter.to(like), *(None if part is None else part.to(like) for part in self[1:]))

    def with_gains(self) -> "NoiseLevels":
        """Multiplied out."""
        scatter, floor = self.scatter, self.floor
        if self.scatter_gain is not None:
            scatter = (scatter.T * self.scatter_gain).T
        if floor is not None and self.floor_gain is not None:
            floor = (floor.T * self.floor_gain).T
        return NoiseLevels(scatter, floor)


def add_rician_noise(signal: Tensor, sigma: Tensor | float, generator: torch.Generator) -> Tensor:
    real, imaginary = torch.randn(2, *signal.shape, generator=generator, dtype=signal.dtype, device=signal.device)
    return _magnitude(signal, real.mul_(sigma), imaginary.mul_(sigma))


def with_noise(signal: Tensor, scatter: Tensor, floor: Tensor, real: Tensor, imaginary: Tensor) -> Tensor:
    """From two standard normal draws, with the mean and variance of averaged magnitudes. No floor gives Gaussian."""
    level = torch.where(floor > 0, floor, scatter).clamp_min(1e-9)
    mean = expected_magnitude(signal, level)
    averaged = mean + (_magnitude(signal, level * real, level * imaginary) - mean) * (scatter / level)
    return torch.where(floor > 0, averaged, signal + scatter * real)


def _magnitude(signal: Tensor, real: Tensor, imaginary: Tensor) -> Tensor:
    """It overwrites the noise."""
    return real.add_(signal).square_().add_(imaginary.square_()).sqrt_()


def expected_magnitude(signal: Value, floor: Value) -> Value:
    """The mean of a Rician measurement. The floor must be positive where there is no signal."""
    signal2, floor2 = signal**2, floor**2
    return (signal2 + floor2 * lift_of_signal(signal2, floor2)).sqrt()


def without_floor(magnitude: Tensor, floor: Tensor) -> Tensor:
    """The signal that has this expected magnitude, or 0."""
    return _signed_power(magnitude, floor).clamp_min_(0).sqrt_()


def with_floor_of_scatter(magnitude: Tensor, scatter: Tensor, floor: Tensor) -> tuple[Tensor, Tensor]:
    """The magnitude that plain Rician noise of this scatter would give, and the noise in it.

    Taking off a floor magnifies the noise near it. A magnitude below the floor comes out negative, not as 0.
    """
    power, scatter2 = _signed_power(magnitude, floor), scatter.square() + _TINY
    power += scatter2 * lift_of_signal(power.clamp_min(0), scatter2)
    blur = magnitude.abs() * scatter + _TINY
    gain = ((magnitude.square() + blur) / (power.abs() + blur)).sqrt_()
    return power.abs().sqrt_().copysign(power), scatter * gain


def _signed_power(magnitude: Tensor, floor: Tensor) -> Tensor:
    magnitude2, floor2 = magnitude.square(), floor.square()
    return magnitude2.copysign(magnitude).sub_(lift_of_magnitude(magnitude2, floor2).mul_(floor2))


@dataclass(frozen=True)
class NoiseModel:
    """How least squares treats noise: "rician" has a floor and weights each volume by its noise; "gaussian" neither."""

    name: str

    def weight(self, sigma: Tensor) -> Tensor:
        return sigma.clamp_min(SMALLEST_NOISE).reciprocal_() if self.name == "rician" else torch.ones_like(sigma)

    def floor(self, sigma: Tensor) -> Tensor:
        """Never quite zero, so that the slope of the expected magnitude stays finite where there is no signal."""
        return sigma.clamp_min(1e-9) if self.name == "rician" else torch.full_like(sigma, 1e-9)
