"""An array of shape (..., volumes), seen as one row per voxel without copying it."""

from collections.abc import Iterator
from typing import Literal

import numpy as np

from verdictmri.large_arrays import is_on_disk, release
from verdictmri.runtime import chunks

_VALUES_AT_A_TIME = 2**23


class VoxelTable:
    """Rows follow the array's own memory order, which for NIfTI data is Fortran's."""

    def __init__(self, signals: np.ndarray) -> None:
        self.grid = signals.shape[:-1]
        self.order: Literal["C", "F"] = "F" if np.isfortran(signals) else "C"
        self.data = signals.reshape(-1, signals.shape[-1], order=self.order)
        self._gathered: tuple[np.ndarray, np.ndarray] = np.zeros(0, int), np.zeros((0, len(self)))

    def __len__(self) -> int:
        return len(self.data)

    def rows(self, voxels: np.ndarray) -> np.ndarray:
        """A float32 copy of these rows, in the array's own memory order."""
        if self.order == "C":
            return self.data.take(voxels, axis=0).astype(np.float32, copy=False)
        by_volume = self.data.T
        if not (is_on_disk(self.data) and len(voxels)):
            return by_volume.take(voxels, axis=1).T.astype(np.float32, copy=False)
        found = np.empty((len(by_volume), len(voxels)), np.float32)
        # Rows from all over the image bring whole volumes into memory.
        for some in chunks(len(by_volume), max(1, _VALUES_AT_A_TIME // (int(np.ptp(voxels)) + 1))):
            found[some] = by_volume[some].take(voxels, axis=1)
            release(self.data)
        return found.T

    def rows_to_read(self, voxels: np.ndarray) -> np.ndarray:
        """The same, but without a copy if they lie together. They must not be changed."""
        is_run = len(voxels) and voxels[-1] - voxels[0] == len(voxels) - 1 and (np.diff(voxels) == 1).all()
        if is_run and self.data.dtype == np.float32 and self.data.flags.writeable and self.data.flags.c_contiguous:
            return self.data[voxels[0] : voxels[-1] + 1]
        return self.rows(voxels)

    def volumes(self, numbers: np.ndarray) -> Iterator[np.ndarray]:
        """Each of these as one value for each row. They must not be changed."""
        if self.order == "C":
            # This is a pass through all of the array, and the b0s are asked for twice.
            if not np.array_equal(self._gathered[0], numbers):
                self._gathered = numbers, self.data.take(numbers, axis=1).T.copy()
            yield from self._gathered[1]
            return
        for number in numbers:
            yield self.data[:, number]
            release(self.data)

    def means(self, *groups: np.ndarray) -> np.ndarray:
        """Of each group of volumes: float32, (groups, rows)."""
        totals, volumes = np.zeros((len(groups), len(self)), np.float32), self.volumes(np.concatenate(groups))
        with np.errstate(invalid="ignore", over="ignore"):
            for volume, number in zip(volumes, np.repeat(range(len(groups)), list(map(len, groups))), strict=True):
                totals[number] += volume
        totals /= np.array([[len(group)] for group in groups], np.float32)
        return totals

    def flatten(self, image: np.ndarray) -> np.ndarray:
        """A value for each row; or several, if the image has more axes than the grid."""
        return image.reshape(len(self), *image.shape[len(self.grid) :], order=self.order)

    def unflatten(self, per_voxel: np.ndarray) -> np.ndarray:
        return per_voxel.reshape(self.grid + per_voxel.shape[1:], order=self.order)


def slice_axis(shape: tuple[int, ...]) -> int:
    """That with the fewest voxels; of equals, the last."""
    return int(np.argsort(np.negative(shape), kind="stable")[-1])
