"""The floor where no voxel is empty, as in an image that was cropped to the gland.

A magnitude varies less the nearer it is to the floor, however many were averaged. So dim patches scatter less than
bright ones, by an amount that gives the floor. Signal that leaks into the scatter has the same trend, but it goes on
rising with the level, where the floor's effect ends.
"""

from typing import NamedTuple

import numpy as np

from verdictmri.models.rice import variance_share

_SHARES = np.linspace(0.2, 1, 81)
_LEAKS = np.geomspace(0.003, 3, 20)  # of the noise variance, at a shell's median level


class Scatter(NamedTuple):
    """Of the diffusion-weighted shells, with the gain divided out. All are (patches, shells)."""

    level: np.ndarray
    power: np.ndarray
    freedom: np.ndarray

    def cost(self, shape: np.ndarray) -> np.ndarray:
        """Each shell's negative log-likelihood, if its power is in proportion to `shape`."""
        scale = (self.freedom * self.power / shape).sum(axis=0) / (self.freedom.sum(axis=0) + 1e-30) + 1e-30
        return (self.freedom * np.log(shape * scale)).sum(axis=0) / 2

    def with_floor(self, floor: np.ndarray) -> float:
        return float(self.cost(variance_share(self.level, floor)).sum())

    def likeliest_floor(self, highest: np.ndarray) -> float:
        """As a share of the highest floor that each shell could have."""
        return float(min(_SHARES, key=lambda share: self.with_floor(share * highest)))

    def with_leak(self, floor: np.ndarray) -> float:
        """The least cost if each shell has this floor, and any leak of signal."""
        noise, relative = variance_share(self.level, floor), self.level / np.median(self.level, axis=0)
        return float(np.min([self.cost(noise + leak * relative**2) for leak in (0, *_LEAKS)], axis=0).sum())
