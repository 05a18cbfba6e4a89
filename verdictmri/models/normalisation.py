"""From raw signals to S/S0. Training data and patient data both pass through here."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from verdictmri.acquisition.protocol import Protocol
from verdictmri.models.noise import NoiseLevels, with_floor_of_scatter
from verdictmri.models.scaling import Scaling
from verdictmri.models.signal_model import SignalModel


class Voxels(NamedTuple):
    """The fitted volumes of some voxels, shell after shell. All are (voxels, volumes), stored volume after volume."""

    signal: Tensor  # S/S0
    noise: Tensor  # the scatter, over S0
    floor: Tensor
    b0_noise: Tensor  # the scatter of each b0 that the volume was divided by

    @classmethod
    def plain(cls, signal: Tensor, noise: Tensor) -> "Voxels":
        """With plain Rician noise. One tensor stands for all three levels, which saves work."""
        return cls(signal, noise, noise, noise)

    @property
    def is_plain(self) -> bool:
        return self.floor is self.noise

    def map(self, change: Callable[[Tensor], Tensor]) -> "Voxels":
        if self.is_plain:
            return Voxels.plain(change(self.signal), change(self.noise))
        return Voxels(*map(change, self))

    def as_plain(self) -> "Voxels":
        """What plain Rician noise of the same scatter would have given, for a fitter that knows no other."""
        return self if self.is_plain else Voxels.plain(*with_floor_of_scatter(self.signal, self.noise, self.floor))


class B0Sharing(NamedTuple):
    members: Tensor  # (echoes, volumes): 1 for the volumes of each echo
    first_volumes: Tensor
    counts: Tensor  # of each echo's b0s


class Normaliser:
    """Divides each volume by the mean of the b0s that the model's `Scaling` gives it."""

    def __init__(self, model: SignalModel, protocol: Protocol, like: Tensor) -> None:
        scaling = Scaling.of(model, protocol)
        echoes, self.weighted = scaling.echoes, scaling.fitted
        b0s = np.unique(np.concatenate([echo.b0s for echo in echoes]))
        self.echo_of_volume = np.argmax([np.isin(scaling.volumes, echo.volumes) for echo in echoes], axis=0)
        self._b0_protocol = protocol.select(b0s)
        self._order, self._b0s, self._echo_of_volume = (
            torch.from_numpy(numbers).to(like.device) for numbers in (scaling.volumes, b0s, self.echo_of_volume)
        )
        self._b0_mean = like.new_tensor(np.stack([np.isin(b0s, echo.b0s) / len(echo.b0s) for echo in echoes]))
        counts = like.new_tensor([len(echo.b0s) for echo in echoes])
        members = like.new_tensor(np.arange(len(echoes))[:, None] == self.echo_of_volume)
        self.b0_counts = counts[self._echo_of_volume]
        # Where S0 is fitted, the b0s only set the unit.
        self.b0_sharing = None if model.fits_s0 else B0Sharing(members, members.argmax(1), counts)

    def weighted_b0s(self) -> tuple[Protocol, Tensor] | None:
        """If some b0s have a weighting of their own: their protocol, and the matrix that averages them for each volume.

        That matrix is (b0s, fitted volumes). A b0 without a direction is the mean of three orthogonal ones.
        """
        if not self._b0_protocol.b.any():
            return None
        count = len(self._b0_protocol)
        b0s = self._b0_protocol.select(np.repeat(np.arange(count), 3))
        directions = np.where(b0s.bvecs.any(axis=1, keepdims=True), b0s.bvecs, np.tile(np.eye(3), (count, 1)))
        return replace(b0s, bvecs=directions), self._b0_mean[self._echo_of_volume].T.repeat_interleave(3, dim=0) / 3

    def has_b0s(self, raw: Tensor) -> Tensor:
        """Whether all of each voxel's b0s are positive."""
        return raw.T.index_select(0, self._b0s).amin(0) > 0

    def first_b0(self, raw: Tensor) -> Tensor:
        """What the first echo is divided by."""
        return self._of_b0s(raw.T)[0]

    def __call__(self, raw: Tensor, levels: NoiseLevels) -> Voxels:
        """`raw` is (voxels, volumes)."""
        by_volume, levels = raw.T.contiguous(), levels.with_gains()
        b0 = self._of_b0s(by_volume)
        if levels.floor is not None:
            b0_scatter = self._of_b0s(levels.scatter.T)
            if self.b0_sharing:
                # An averaged b0 is precise, but its floor still lifts it.
                lowered = with_floor_of_scatter(b0, b0_scatter, self._of_b0s(levels.floor.T))[0]
                b0 = lowered.clamp(0.3 * b0, b0)
        scale = b0.reciprocal_().index_select(0, self._echo_of_volume)
        signal, noise = (part.index_select(0, self._order) * scale for part in (by_volume, levels.scatter.T))
        if levels.floor is None:
            return Voxels.plain(signal.T, noise.T)
        floor, b0_noise = levels.floor.T.index_select(0, self._order), b0_scatter.index_select(0, self._echo_of_volume)
        return Voxels(signal.T, noise.T, (floor * scale).T, (b0_noise * scale).T)

    def _of_b0s(self, by_volume: Tensor) -> Tensor:
        """The mean over each echo's b0s, (echoes, voxels)."""
        return self._b0_mean @ by_volume.index_select(0, self._b0s)
