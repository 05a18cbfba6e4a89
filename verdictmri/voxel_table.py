"""An array of shape (..., volumes), seen as one row per voxel without copying it."""

from typing import Literal

import numpy as np


class VoxelTable:
    """Rows follow the array's own memory order, which for NIfTI data is Fortran's."""

    def __init__(self, signals: np.ndarray) -> None:
        self.grid = signals.shape[:-1]
        self.order: Literal["C", "F"] = "F" if np.isfortran(signals) else "C"
        self.data = signals.reshape(-1, signals.shape[-1], order=self.order)

    def __len__(self) -> int:
        return len(self.data)

    def rows(self, voxels: np.ndarray) -> np.ndarray:
        """A float32 copy of these rows, in the array's own memory order."""
        rows = self.data.T.take(voxels, axis=1).T if self.order == "F" else self.data.take(voxels, axis=0)
        return rows.astype(np.float32, copy=False)

    def flatten(self, image: np.ndarray) -> np.ndarray:
        return image.ravel(order=self.order)

    def unflatten(self, per_voxel: np.ndarray) -> np.ndarray:
        return per_voxel.reshape(self.grid + per_voxel.shape[1:], order=self.order)


def slice_axis(shape: tuple[int, ...]) -> int:
    """That with the fewest voxels; of equals, the last."""
    return int(np.argsort(np.negative(shape), kind="stable")[-1])
